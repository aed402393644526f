"""What a recorder checks before it writes, besides the tensors."""

import math
import re
from collections.abc import Mapping
from pathlib import Path

from fedworth.clients import Client, as_client, in_order
from fedworth.errors import FedworthError, refusing
from fedworth.files import SCRATCH_PREFIX
from fedworth.names import agreed_names, checked_names
from fedworth.policy import PolicyChoice, as_policy
from fedworth.run import manifest
from fedworth.run.headers import RunHeader
from fedworth.run.manifest import LOCK, Manifest
from fedworth.run.servers import ServerRule, as_rule

_MOST_WEIGHT = 1e300  # so that sums over clients and rounds stay finite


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


def checked_terms(
    server: ServerRule | str | None, policy: PolicyChoice, columns: object = None, classes: object = None
) -> RunHeader:
    """The run's header, with only what was given counted as set."""
    terms: dict[str, object] = {} if server is None else {"server": as_rule(server)}
    is_hash = isinstance(policy, str) and re.fullmatch("[0-9a-fA-F]{64}", policy)
    agreed = None if is_hash else as_policy(policy)
    if policy is not None:
        terms["policy"] = agreed.sha256 if agreed else str(policy).lower()
    for term, given in (("columns", columns), ("classes", classes)):
        if given is not None:
            terms[term] = checked_names(term, given)
            agreed_names(term, policy=agreed, option=terms[term])  # a clash must show before training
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
            f"In round {number}, the weight of client {client!r}",
            TypeError,
            ValueError,
            RuntimeError,
            OverflowError,
        ):
            checked[client] = float(weights[client])
            if not 0 <= checked[client] < math.inf:
                raise ValueError(f"it must be finite and not negative, but is {checked[client]}.")
            if checked[client] > _MOST_WEIGHT:
                raise ValueError(f"{checked[client]:g} is too large to add up. Scale all the weights down.")
    if checked and not any(checked.values()):
        raise FedworthError(
            f"In round {number}, the weights of {list(checked)} sum to 0, "
            "so the models have no weighted mean."
        )
    return checked
