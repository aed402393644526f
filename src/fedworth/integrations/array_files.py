"""Files of arrays. Nothing in them is ever run."""

import json
import pickle
import re
import zipfile
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
from safetensors.torch import load_file
from torch import Tensor

from fedworth.errors import FedworthError, refusing
from fedworth.integrations.pickles import Unread, load_pickle, load_torch
from fedworth.names import listed
from fedworth.run.states import holds_numbers

_TORCH = (".pt", ".pth", ".ckpt", ".bin", ".tar")
SUFFIXES = (".safetensors", ".npz", ".npy", ".pkl", ".pickle", *_TORCH)
_INDEX = ".index.json"
_SHARD = re.compile(r"(.*-)([0-9]+)(-of-([0-9]{1,5})\.\w+)")
# What Transformers and PEFT call the model in a checkpoint's folder, and the order in which they look.
_IN_FOLDERS = [
    name + index
    for name in ("adapter_model.safetensors", "adapter_model.bin", "model.safetensors", "pytorch_model.bin")
    for index in ("", _INDEX)
]
# Where training scripts put the model, and what they keep beside it.
_NESTS = ("state_dict", "model_state_dict", "model", "model_state", "net", "weights")
_TRAINING_STATE = re.compile(r"opt|sched|scaler|rng|random|callback|loops|metric|meta|hist", re.IGNORECASE)
_FIGURE = re.compile(
    r"(\w+_)?(epoch|step|iter|iteration|round|loss|acc|accuracy|score|lr|seed|time|version|example|sample)s?",
    re.IGNORECASE,
)
_SAVE_TENSORS = "Save tensors alone, as torch.save(model.state_dict(), path) does."


def read_arrays(path: Path) -> dict[str, Any]:
    """A file's entries by name. Those of a list are named "0", "1" and so on."""
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise FedworthError(f"Cannot read {path}: its name must end in one of {', '.join(SUFFIXES)}.")
    if not path.is_file():
        raise FedworthError(f"There is no file {path}.")
    # A damaged file can make these libraries raise nearly anything.
    with refusing(f"Cannot read {path}", Exception):
        try:
            saved = _load(path, suffix)
        except pickle.UnpicklingError as error:
            # torch's own message advises loading it unsafely.
            named = re.search(r"GLOBAL ([\w.]+)", str(error))
            raise _holds_objects(path, named[1] if named else None) from error
    if isinstance(saved, Unread):
        raise _holds_objects(path, saved.kind)
    if not isinstance(saved, Mapping | list):
        raise FedworthError(f"{path} holds a {type(saved).__name__}, not a dict of tensors.")
    return _by_name(saved)


def read_checkpoint(path: Path, keys: Collection[str] = ()) -> dict[str, Any]:
    """The model in a file, a set of shards or a checkpoint's folder, without the metadata beside it.

    Whatever stands under one of the model's `keys` is kept, so that the caller can refuse it by name.
    """
    entries: dict[str, Any] = {}
    for file in _files(path):
        entries |= _model_in(read_arrays(file), file)
    has_tensors = any(isinstance(entry, Tensor) for entry in entries.values())
    model = {
        key: entry
        for key, entry in entries.items()
        if key in keys or not _is_metadata(key, entry, has_tensors)
    }
    for key, entry in (model if any(map(_is_array, model.values())) else entries).items():
        if isinstance(entry, Unread) and not key.endswith("_extra_state"):
            raise _holds_objects(path, f"{entry.kind} at {key!r}")
    if not model:
        raise FedworthError(f"{path} holds no tensors, only {listed(list(entries)) or 'an empty dict'}.")
    return model


def _load(path: Path, suffix: str) -> Any:
    if suffix == ".safetensors":
        return load_file(path)
    if suffix in _TORCH or (suffix in (".pkl", ".pickle") and zipfile.is_zipfile(path)):
        return load_torch(path)
    if suffix != ".npz":
        with path.open("rb") as file:
            return _load_npy(file) if suffix == ".npy" else load_pickle(file)
    if not zipfile.is_zipfile(path):
        raise FedworthError(f"Cannot read {path}: it is damaged, or numpy.savez did not write it.")
    with zipfile.ZipFile(path) as archive:
        return {name.removesuffix(".npy"): _load_npy(archive.open(name)) for name in archive.namelist()}


def _load_npy(file: IO[bytes]) -> Any:
    npy = np.lib.format
    read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    if read_header(file)[2].hasobject:
        return load_pickle(file)
    file.seek(0)
    return npy.read_array(file, allow_pickle=False)


def _files(path: Path) -> list[Path]:
    if path.is_dir():
        found = [path / name for name in _IN_FOLDERS if (path / name).is_file()]
        if not found:
            raise FedworthError(
                f"The folder {path} holds no model.safetensors, pytorch_model.bin or adapter, whole or in "
                "shards. Name the model's file. Shards of torch.distributed.checkpoint must be joined first."
            )
        path = found[0]
    if path.name.lower().endswith(_INDEX):
        with refusing(f"{path} is not an index of shards", Exception):
            names = sorted({Path(name).name for name in json.loads(path.read_bytes())["weight_map"].values()})
    elif shard := _SHARD.fullmatch(path.name):
        # One shard alone would pass for a client that left the other layers unchanged.
        start = 1 - path.with_name(f"{shard[1]}{'0' * len(shard[2])}{shard[3]}").exists()
        names = [f"{shard[1]}{n:0{len(shard[2])}}{shard[3]}" for n in range(start, start + int(shard[4]))]
    else:
        return [path]
    for name in names:
        if not path.with_name(name).is_file():
            raise FedworthError(f"{path} is part of a model in {len(names)} shards, and {name} is missing.")
    return [path.with_name(name) for name in names]


def _model_in(entries: dict[str, Any], path: Path) -> dict[str, Any]:
    nests = [name for name, entry in entries.items() if _holds_arrays(entry)]
    if usual := [name for name in nests if name in _NESTS]:
        nests = usual
    elif any("." in key and _is_array(entry) for key, entry in entries.items()):
        return entries
    elif pickled := [name for name in _NESTS if isinstance(entries.get(name), Unread)]:
        raise _holds_objects(path, f"{entries[pickled[0]].kind} at {pickled[0]!r}")
    else:
        nests = [name for name in nests if not _TRAINING_STATE.search(name) and name != "_extra_state"]
        if nests and (beside := [key for key, entry in entries.items() if _is_weight(key, entry)]):
            nests += beside
    if len(nests) > 1:
        raise FedworthError(
            f"{path} holds several models ({', '.join(nests)}). Save the one that counts alone."
        )
    return _model_in(_by_name(entries[nests[0]]), path) if nests else entries


def _is_metadata(key: str, entry: Any, beside_tensors: bool) -> bool:
    if "." in key or key == "_extra_state":  # a layer's
        is_weight = isinstance(entry, Unread) and not key.endswith("_extra_state")
        return not is_weight and not holds_numbers(key, entry)
    if _is_array(entry):
        return not _is_weight(key, entry)
    # A scikit-learn model may have a plain number for an intercept. A PyTorch one may not.
    is_numbers = isinstance(entry, float) or (isinstance(entry, list) and not _holds_arrays(entry))
    return beside_tensors or not is_numbers or bool(_FIGURE.fullmatch(key) or _TRAINING_STATE.search(key))


def _is_weight(key: str, entry: Any) -> bool:
    if not _is_array(entry) or (isinstance(entry, np.ndarray) and entry.dtype.kind not in "biufc"):
        return False
    return not (entry.ndim == 0 and _FIGURE.fullmatch(key)) and not key.endswith("rng_state")


def _is_array(entry: Any) -> bool:
    return isinstance(entry, Tensor | np.ndarray)


def _holds_arrays(entry: Any) -> bool:
    parts: Iterable[Any] = (
        entry.values() if isinstance(entry, Mapping) else entry if isinstance(entry, list) else ()
    )
    return any((_is_array(part) and part.ndim > 0) or _holds_arrays(part) for part in parts)


def _by_name(saved: Mapping[Any, Any] | list[Any]) -> dict[str, Any]:
    return {
        str(key): part for key, part in (saved.items() if isinstance(saved, Mapping) else enumerate(saved))
    }


def _holds_objects(path: Path, what: str | None) -> FedworthError:
    problem = f"it holds Python objects ({what})" if what else "it is damaged, or holds Python objects"
    return FedworthError(f"Cannot read {path}: {problem}, and loading those could run code. {_SAVE_TENSORS}")
