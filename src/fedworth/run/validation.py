"""What a recorder checks before it writes, besides the tensors."""

import math
import re
from collections.abc import Mapping
from pathlib import Path

from fedworth.clients import Client, as_client, in_order
from fedworth.errors import FedworthError, refusing
from fedworth.files import SCRATCH_PREFIX
from fedworth.policy import Policy, PolicyChoice, as_policy
from fedworth.run import manifest
from fedworth.run.headers import RunHeader
from fedworth.run.manifest import LOCK, Manifest
from fedworth.run.servers import ServerRule, as_rule


def check_folder(path: Path, resume: bool) -> bool:
    """Refuse a folder that is not ours to write in. Return whether it holds a run."""
    names = {entry.name for entry in path.iterdir()} if path.exists() else set()
    if manifest.MANIFEST in names and resume:
        Manifest.of(path)
        return True
    if manifest.MANIFEST in names:
        raise FedworthError(
            f"{path} already holds a run. Choose another folder, or resume to continue that one."
        )
    # A recorder that was killed while starting leaves these, and no round to lose.
    ours = {LOCK, manifest.INITIAL, manifest.SIMULATION} if LOCK in names else set()
    if any(name not in ours and not (ours and name.startswith(SCRATCH_PREFIX)) for name in names):
        raise FedworthError(f"{path} is not empty and is not a run. Choose a new or empty folder.")
    return False


def checked_terms(server: ServerRule | str | None, policy: PolicyChoice) -> RunHeader:
    """The run's header, with only what was given counted as set."""
    terms: dict[str, object] = {} if server is None else {"server": as_rule(server)}
    if policy is not None:
        is_hash = isinstance(policy, str) and re.fullmatch("[0-9a-fA-F]{64}", policy)
        terms["policy"] = str(policy).lower() if is_hash else (as_policy(policy) or Policy()).sha256
    return RunHeader.model_validate(terms)


def checked_weights(models: object, weights: object, number: int) -> dict[Client, float]:
    models = weights if models is None else models
    if not isinstance(models, Mapping) or not isinstance(weights, Mapping):
        raise FedworthError(f"In round {number}, `models` and `weights` must be dicts keyed by client.")
    for client in models.keys() ^ weights.keys():
        has, lacks = ("model", "weight") if client in models else ("weight", "model")
        raise FedworthError(f"In round {number}, client {client!r} has a {has} but no {lacks}.")
    checked = {}
    for client in in_order(map(as_client, models)):
        with refusing(
            f"In round {number}, the weight of client {client!r}", TypeError, ValueError, RuntimeError
        ):
            checked[client] = float(weights[client])
            if not 0 <= checked[client] < math.inf:
                raise ValueError(f"it must be finite and not negative, but is {checked[client]}.")
    if checked and not 0 < sum(checked.values()) < math.inf:
        raise FedworthError(
            f"In round {number}, the weights of {list(checked)} sum to {sum(checked.values()):g}, "
            "so the models have no weighted mean."
        )
    return checked
