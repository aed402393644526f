"""What classifiers predict: probabilities, logits or plain classes."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedworth.clients import as_read
from fedworth.errors import FedworthError
from fedworth.names import Names, listed
from fedworth.sheets.cells import MISSING, column_key, read_number
from fedworth.sheets.examples import NAME_CLASSES, Examples, check_guessed_classes
from fedworth.text import as_text

Array = NDArray[Any]
_ROUNDING = 0.0051  # of a probability that was saved with two decimals
_REGRESSION = "For regression, choose a metric such as r2."


def as_class_scores(
    given: Mapping[str, Array], labels: Array, classes: Names | None, metric: str
) -> tuple[dict[str, Array], Array]:
    """Outputs with a column for each class, or one for the second of two, and the labels as class numbers.

    Plain classes become probabilities of 0 and 1. The last of `given` is the joint model's.
    """
    *_, (last, joint) = given.items()
    names = classes or _find_classes(labels, joint, metric)
    truth = _places("the labels", labels, names)
    joint_is_plain = _is_plain(joint, names, True)
    if labels.dtype.kind == "U" and not classes and joint.dtype.kind == "U":
        _check_spelling(names, set(np.unique(joint).tolist()))
    outputs = {}
    for owner, array in given.items():
        if _is_plain(array, names, joint_is_plain):
            array = _places(owner, array, names)[:, None] == np.arange(len(names))
        elif array.shape[1:] != (len(names),) and (array.ndim > 1 or len(names) != 2):
            raise FedworthError(
                f"There are {len(names)} classes ({listed(names)}), but the predictions of {owner} have the "
                f"shape {list(array.shape)}. Give a column for each class, with 0 for one that a member "
                "never saw. If the labels lack a class, name them all with `classes`."
            )
        outputs[owner] = array
    are_probabilities = check_one_kind(outputs)
    for owner, array in outputs.items():
        outputs[owner] = _tidied(owner, array, are_probabilities)
    if labels.dtype.kind == "U" and not classes and not joint_is_plain:
        check_guessed_classes(Examples("The test set", truth, labels), outputs[last])
    return outputs, truth


def check_one_kind(outputs: Mapping[str, Array]) -> bool:
    """Whether all are probabilities. Otherwise none may be, since logits are on another scale."""
    outside = [owner for owner, array in outputs.items() if not _within_one(array)]
    inside = [owner for owner, array in outputs.items() if owner not in outside and array.max() > array.min()]
    if outside and (inside or all(outputs[owner].min() >= 0 for owner in outside)):
        odd = outputs[outside[0]]
        beside = f"while {inside[0]} gives probabilities" if inside else "and no model gives one below 0"
        raise FedworthError(
            f"There is a prediction of {odd.max() if odd.max() > 1 else odd.min():g} from {outside[0]}, "
            f"{beside}. Give probabilities from 0 to 1 for all models, or logits for all. {_REGRESSION}"
        )
    return not outside


def _within_one(array: Array) -> bool:
    return bool(array.min() >= 0 and array.max() <= 1)


def _find_classes(labels: Array, joint: Array, metric: str) -> Names:
    """In scikit-learn's order, which is sorted."""
    found = np.unique(labels)
    if labels.dtype.kind == "U":
        for label in (label for label in found.tolist() if label.casefold() in MISSING - {"none"}):
            raise FedworthError(
                f"The label at position {np.argmax(labels == label):,} is {label!r}. Fill it in, or drop "
                f"that row. If it is a class: {NAME_CLASSES}"
            )
    elif (found % 1).any():
        raise FedworthError(
            f"The metric {metric} needs classes, and {found[found % 1 != 0][0]:g} is a label. {_REGRESSION}"
        )
    elif found[0] >= 0 and found[-1] < (width := joint.shape[1] if joint.ndim > 1 else 2):
        found = np.arange(width)
    return tuple(map(as_text, found.tolist()))


def _check_spelling(names: Names, predicted: set[str]) -> None:
    """A slip in a label would make a class of its own, which no model ever gets right."""
    letters = {column_key(as_read(name)): name for name in names if name in predicted}
    for name in names:
        if name not in predicted and (other := letters.get(column_key(as_read(name)))):
            raise FedworthError(
                f"Are the labels {name!r} and {other!r} one class? If so, spell it one way. If not, name all "
                "classes with `classes`."
            )


def _is_plain(array: Array, names: Names, joint_is_plain: bool) -> bool:
    """Whether these are classes, and not scores. Among the classes 1 and 2, all ones could be either."""
    if array.dtype.kind == "U" or array.ndim > 1 or len(names) > 2:
        return array.ndim == 1
    numbers = [number for name in names if (number := read_number(name, ".")) is not None]
    return bool(np.isin(array, numbers).all()) and (joint_is_plain or not _within_one(array))


def _places(owner: str, given: Array, names: Names) -> Array:
    try:
        places = np.asarray(Examples(f"What is given for {owner}", given, given, names)[1])
    except FedworthError as error:
        raise FedworthError(
            f"{error} If that is a class too, name them all with `classes`. Probabilities need a column for "
            f"each class. {_REGRESSION}"
        ) from error
    for stray in places[~np.isin(places, np.arange(len(names)))][:1]:
        raise FedworthError(f"What is given for {owner} has {stray:g}, which is none of {listed(names)}.")
    return places.astype(np.int64)


def _tidied(owner: str, given: Array, are_probabilities: bool) -> Array:
    """A table that needs no change is not copied."""
    array = given.astype(np.float64)
    if array.ndim > 1 and are_probabilities:
        sums = array.sum(1)
        for row in np.flatnonzero(abs(sums - 1) > min(0.5, _ROUNDING * array.shape[1]))[:1]:
            raise FedworthError(
                f"The probabilities of {owner} at position {row:,} sum to {sums[row]:.4g}, not to 1."
            )
        if abs(sums - 1).max() > 1e-5:
            given = array = array / sums[:, None]
    if array.shape[1:] == (2,):
        array = array[:, 1] if are_probabilities else array[:, 1] - array[:, 0]
    if array.ndim > 1:
        return given if given.dtype.kind == "f" else array.astype(np.float32)
    # Single precision is quicker, but would turn a near-certain yes into a certain one.
    single = array.astype(np.float32)
    return array if ((single == 1) & (array < 1)).any() else single
