"""Predictions as users hand them over, checked and put in one form."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import chain
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from fedworth.clients import Client, Spellings, as_client, in_order
from fedworth.errors import FedworthError, refusing
from fedworth.names import Names, find_names, listed
from fedworth.predictions.classes import as_class_scores, check_one_kind
from fedworth.run.states import as_tensor, digest
from fedworth.scoring.metrics import MetricSpec
from fedworth.sheets.cells import TRUTHS, read_number

Array = NDArray[Any]
JOINT, LABELS = "the joint model", "the labels"


@dataclass(frozen=True)
class Predictions:
    weights: dict[Client, float]  # in the members' order
    outputs: list[Array]  # each member's, and last the joint model's, all in one shape
    labels: Array
    is_double: bool  # whether they are scored in double precision

    @property
    def fingerprint(self) -> str:
        """In single precision and with names as text, so that arrays and a table saved from them agree."""
        named = [(str(client), weight) for client, weight in self.weights.items()]
        return digest(chain([named], (as_tensor(each.astype(np.float32) + 0) for each in self.outputs)))


def checked(
    alone: Any, together: Any, labels: Any, weights: Any, metric: MetricSpec, classes: Names | None
) -> Predictions:
    """`fedworth.value_predictions` describes what these may be."""
    members = _by_member(alone, "`alone`")
    if not members:
        raise FedworthError("`alone` holds no member's predictions.")
    sizes = _weights(weights, list(members))
    given = {f"the member {client!r}": members[client] for client in sizes} | {JOINT: together}
    _check_row_order(given | {LABELS: labels})
    truth = _array(labels, LABELS)
    given, classes = _columns_in_order(given, truth, classes)
    arrays = {owner: _array(each, owner) for owner, each in given.items()}
    for owner, array in arrays.items():
        if len(array) != len(truth):
            raise FedworthError(
                f"There are {len(truth):,} labels, but {len(array):,} predictions of {owner}. Every model "
                "must predict the same test rows, in the same order."
            )

    has_text = truth.dtype.kind == "U"
    if truth.ndim == 1 and (metric.kind == "classes" or (metric.kind == "any" and has_text)):
        outputs, truth = as_class_scores(arrays, truth, classes, metric.name)
        is_double = any(each.ndim == 1 and each.dtype == np.float64 for each in outputs.values())
    else:
        for owner, array in (arrays | {LABELS: truth}).items():
            if array.dtype.kind == "U":
                raise FedworthError(
                    f"The metric {metric.name} needs numbers, but there is text in what is given for {owner}."
                )
        outputs = {owner: array.astype(np.float64, copy=False) for owner, array in arrays.items()}
        is_double = True
        if metric.kind in ("classes", "masks"):
            check_one_kind(outputs)
    for owner, array in outputs.items():
        if array.shape != outputs[JOINT].shape:
            raise FedworthError(
                f"The predictions of {owner} have the shape {list(array.shape)}, and those of {JOINT} "
                f"{list(outputs[JOINT].shape)}. Give them all in one form."
            )
    return Predictions(sizes, list(outputs.values()), truth, is_double)


def _by_member(given: Any, name: str) -> dict[Client, Any]:
    if not hasattr(given, "items") and not isinstance(given, list | tuple):
        raise FedworthError(f"{name} must be a dict by member, not this {type(given).__name__}.")
    pairs = [
        (as_client(key), each)
        for key, each in (given.items() if hasattr(given, "items") else enumerate(given))
    ]
    clients = [client for client, _ in pairs]
    Spellings().check(clients, f"In {name}")
    if len(set(clients)) < len(clients):
        raise FedworthError(f"{name} lists {max(clients, key=clients.count)!r} twice.")
    return dict(pairs)


def _weights(given: Any, members: list[Client]) -> dict[Client, float]:
    """A list goes with the members in the order that they were given in."""
    if isinstance(given, list | tuple | np.ndarray):
        if len(given) > len(members):
            raise FedworthError(f"There are {len(given):,} weights for {len(members):,} members.")
        given = dict(zip(members, given, strict=False))
    weights = _by_member({} if given is None else given, "`weights`")
    if lacking := [repr(client) for client in members if client not in weights]:
        raise FedworthError(
            f"There is no weight for {listed(lacking)}. Give each member's number of training rows, or "
            "whatever else the federation weighs it by."
        )
    if strays := [repr(client) for client in weights if client not in members]:
        raise FedworthError(
            f"There is a weight for {listed(strays)}, but no predictions. Give both, or neither."
        )
    for client, weight in weights.items():
        if not isinstance(weight, Real) or not 0 <= float(weight) < math.inf:
            raise FedworthError(f"The weight of {client!r} must be a number of at least 0, not {weight!r}.")
    if not any(weights.values()):
        raise FedworthError("Every weight is 0, so there is nobody to value.")
    return {client: float(weights[client]) for client in in_order(members)}


def _array(given: Any, owner: str) -> Array:
    """Numbers or text, with nothing missing. A single column loses its axis."""
    with refusing(f"Cannot read what is given for {owner}", TypeError, ValueError):
        if isinstance(given, torch.Tensor):
            given = as_tensor(given).to(torch.promote_types(given.dtype, torch.float32))
        # As objects, because NumPy would turn a NaN among texts into the text "nan".
        array = np.asarray(given, object if isinstance(given, list | tuple) else None)
        if not array.ndim or not array.size:
            raise ValueError(
                f"it must be an array with a row for each test row, not this {type(given).__name__}."
            )
        missing = pd.isna(array) | np.ma.getmask(given if np.ma.isMaskedArray(given) else array)
        if not missing.any() and array.dtype.kind not in "biuf":
            array = np.array(array.tolist())
            array = array if array.dtype.kind in "biuf" else np.char.strip(array.astype(str))
            missing = np.asarray(array == "") if array.dtype.kind == "U" else missing
    if array.dtype.kind == "f" and not missing.any():
        missing = ~np.isfinite(array)
    if len(rows := np.flatnonzero(missing.reshape(len(array), -1).any(1))):
        raise FedworthError(
            f"A value is missing or infinite for {owner}, at position {rows[0]:,} ({len(rows):,} of "
            f"{len(array):,} rows in all). Fill it in, or drop that row for everyone."
        )
    array = array.astype(np.uint8) if array.dtype.kind == "b" else array
    return array[:, 0] if array.shape[1:] == (1,) else array


def _check_row_order(given: Mapping[str, Any]) -> None:
    """Rows are matched by position, where pandas would match them by index."""
    indexed = [(owner, each.index) for owner, each in given.items() if hasattr(each, "iloc")]
    for owner, index in indexed[:-1]:
        other, theirs = indexed[-1]
        if not index.equals(theirs) and len(index) == len(theirs) and set(index) == set(theirs):
            raise FedworthError(
                f"The index is in one order for {owner} and in another for {other}. Put them in one order "
                "or, if the rows match by position, pass arrays from .to_numpy()."
            )


def _columns_in_order(
    given: dict[str, Any], labels: Array, classes: Names | None
) -> tuple[dict[str, Any], Names | None]:
    """DataFrames' columns are matched by name. If the joint model's name the labels, they are the classes."""

    def names(frame: Any) -> dict[str, int]:
        columns = list(frame.columns) if hasattr(frame, "iloc") and frame.ndim == 2 else []
        are_named = len(columns) > 1 and columns != list(range(len(columns)))
        return {str(name): place for place, name in enumerate(columns) if are_named}

    order = tuple(names(given[JOINT]))
    if order and labels.ndim == 1:
        if classes and all(find_names(classes, order).values()):
            order = classes
        elif not classes and _are_classes(order, labels):
            order = classes = tuple(map(str, in_order(order)))
    arranged = dict(given)
    for owner, frame in given.items():
        if order and (own := names(frame)):
            found = find_names(order, own)
            if frame.shape[1] != len(order) or None in found.values():
                raise FedworthError(
                    f"The columns of {owner} are {listed(list(own))}, where {listed(order)} are needed."
                )
            arranged[owner] = frame.iloc[:, [own[str(name)] for name in found.values()]]
    return arranged, classes


def _are_classes(names: Names, labels: Array) -> bool:
    if labels.dtype.kind == "U":
        return any(find_names(np.unique(labels).tolist(), names).values())
    return all(name.casefold() in TRUTHS or read_number(name, ".") is not None for name in names)
