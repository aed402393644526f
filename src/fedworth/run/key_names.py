"""The names that wrappers and savers give to one tensor."""

import re
from collections.abc import Callable, Collection

Spelling = Callable[[str], str]
Matches = dict[str, list[str]]  # for each key, the known keys that it may mean

# DataParallel's at the front, and anywhere those of torch.compile, Opacus, FSDP and activation checkpoints.
_WRAPPERS = re.compile(
    r"(?:^|(?<=\.))_(?:orig_mod|module|forward_module|fsdp_wrapped_module|checkpoint_wrapped_module)\."
)
_PARALLEL = re.compile(r"^(?:module\.)+")
# A module's own name for a tensor, and the one in files.
_AS_SAVED = [
    (r"(?<=\.)module\.", ""),
    # PEFT leaves out the adapter's name, which is "default" unless the user chose one.
    (r"\bmodules_to_save\.([^.]+\.)?", ""),
    (r"\bprompt_encoder\.[^.]+\.embedding\.weight$", "prompt_embeddings"),
    (
        r"\b((?:lora|ia3|hada|lokr|vera|b?oft|fourierft|ln_tuning|trainable_tokens)_\w+)\.(?!weight$|bias$)[^.]+",
        r"\1",
    ),
    (r"\.default(?=\.|$)", ""),
    (r"\b(lora_magnitude_vector)\.weight$", r"\1"),
    # weight_norm, before and after it became a parametrization.
    (r"\bparametrizations\.(\w+)\.original0$", r"\1_g"),
    (r"\bparametrizations\.(\w+)\.original1$", r"\1_v"),
    # Transformers writes these for the models that came from TensorFlow.
    (r"\bLayerNorm\.weight$", "LayerNorm.gamma"),
    (r"\bLayerNorm\.bias$", "LayerNorm.beta"),
]


def unwrapped(key: str) -> str:
    return _PARALLEL.sub("", _WRAPPERS.sub("", key))


def as_saved(key: str) -> str:
    key = unwrapped(key)
    for pattern, replacement in _AS_SAVED:
        key = re.sub(pattern, replacement, key)
    return key


def by_name(keys: Collection[str], known: Collection[str]) -> Matches:
    """Each key's matches under the strictest spelling that gives it any."""
    matches = {key: [key] if key in known else [] for key in keys}
    for spelling in (unwrapped, as_saved):
        if missing := [key for key in keys if not matches[key]]:
            names = _spelled(known, spelling)
            matches |= {key: names.get(spelling(key), []) for key in missing}
    return matches


def by_prefix(keys: Collection[str], known: Collection[str]) -> Matches | None:
    """The matches of all `keys` once a prefix that they share is dropped, added or exchanged.

    As little is dropped as will do. If the rest then fits several parts of the model, each key has
    a match in each of them.
    """
    for spelling in (unwrapped, as_saved):
        ours, names = {key: spelling(key) for key in keys}, _spelled(known, spelling)
        for dropped in _shared_prefixes(ours.values()):
            rests = {key: name.removeprefix(dropped) for key, name in ours.items()}
            first = next(iter(rests.values()))
            fitting = [
                added
                for added in (name.removesuffix(first) for name in names if f".{name}".endswith(f".{first}"))
                if all(added + rest in names for rest in rests.values())
            ]
            if any(
                not dropped or not added or _is_wrapper(added, rests.values(), names) for added in fitting
            ):
                return {
                    key: [k for added in fitting for k in names[added + rest]] for key, rest in rests.items()
                }
    return None


def _is_wrapper(prefix: str, rests: Collection[str], names: Collection[str]) -> bool:
    """Whether a prefix may stand for another. `fc1.` for `fc2.` is another layer, not another wrapper."""
    return all(name.startswith(prefix) for name in names) and all("." in rest for rest in rests)


def _spelled(keys: Collection[str], spelling: Spelling) -> Matches:
    names: Matches = {}
    for key in keys:
        names.setdefault(spelling(key), []).append(key)
    return names


def _shared_prefixes(names: Collection[str]) -> list[str]:
    """From none to the longest."""
    first = next(iter(names))
    prefixes = ["", *(first[: dot.end()] for dot in re.finditer(r"\.", first))]
    return [prefix for prefix in prefixes if all(name.startswith(prefix) for name in names)]
