"""Predictions in one table, and the members' weights."""

import csv
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from fedworth.errors import FedworthError
from fedworth.integrations.test_tables import Table, find_label, is_identifier, open_table
from fedworth.names import Names, find_names, listed
from fedworth.sheets import read_sheet
from fedworth.sheets.cells import read_number

_JOINT = ("together", "joint", "federated", "federation", "global")
_WEIGHTS = {"member": ("client", "name", "site"), "weight": ("size", "rows", "examples", "n")}
_BEFORE_CLASS = re.compile(r"[\s:._/\-\[(]")


def read_predictions(
    path: Path,
    members: Collection[str],
    label: str | None = None,
    together: str | None = None,
    classes: Names | None = None,
    ignore: Sequence[str] = (),
) -> tuple[dict[str, Any], Any, Any]:
    """`alone`, `together` and `labels`. Every column must have a role, so that no member is forgotten."""
    table = open_table(path, label, [together] if together else _JOINT)
    left_out = find_names(ignore, table.names)
    names = [name for name in table.names if name not in left_out.values()]
    own = set(find_names(members, names).values())
    label = find_label(path, table, label, [name for name in names if name not in own], False)
    names.remove(label)

    joint = _joint_columns(path, [name for name in names if name not in own], together)
    columns = {member: _member_columns(path, member, names, list(joint)) for member in members}
    used = [name for each in (joint, *columns.values()) for name in each.values()]
    if len(set(used)) < len(used):
        raise FedworthError(f"The column {max(used, key=used.count)!r} of {path} fits two models. Rename it.")
    labels = table.labels(label, classes)
    if strays := [repr(name) for name in names if name not in used and _may_predict(table, name, labels)]:
        raise FedworthError(
            f"{path} has the column {listed(strays)}, of no member that has a weight. Give the member's "
            "weight with --weights, or leave the column out with --ignore."
        )
    alone = {member: _read(table, each, classes) for member, each in columns.items()}
    return alone, _read(table, joint, classes), labels


def read_weights(given: str) -> dict[str, float]:
    """From `alice=1200,bob=800`, or from a table with the columns member and weight."""
    if "=" in given and not Path(given).is_file():
        pairs = [
            part.rpartition("=")[::2] for part in next(csv.reader([given], skipinitialspace=True)) if part
        ]
        names, numbers = [name.strip() for name, _ in pairs], [read_number(n.strip(), ".") for _, n in pairs]
        if "" in names:
            raise FedworthError(
                f"Write the weights as alice=1200,bob=800, without separators, not {given!r}."
            )
    else:
        sheet = read_sheet(given, list(_WEIGHTS), _WEIGHTS)
        names, numbers = sheet.text("member"), sheet.numbers_or_blanks("weight")
    weights = {}
    for name, number in zip(names, numbers, strict=True):
        if number is None or name in weights:
            raise FedworthError(f"--weights must give {name!r} exactly one number.")
        weights[name] = number
    return weights


def _may_predict(table: Table, name: str, labels: Any) -> bool:
    """Ids and remarks do not."""
    if not table.is_text(name):
        return not is_identifier(table, name)
    try:
        return not set(table.labels(name, None).tolist()).isdisjoint(labels.tolist())
    except FedworthError:  # for an empty cell
        return bool(labels.dtype.kind == "U")


def _by_class(model: str, names: Sequence[str]) -> dict[str, str]:
    """The columns such as `alice:cat` or `alice[cat]`, under their classes."""
    found = {}
    for name in names:
        for mark in _BEFORE_CLASS.finditer(name):
            if find_names([model], [name[: mark.start()]])[model]:
                rest = name[mark.end() :].strip()
                bracketed = rest[-1:] in (")", "]") and (mark[0] in "[(" or rest[0] in "[(")
                found[rest[:-1].lstrip("[(") if bracketed else rest] = name
                break
    return found


def _joint_columns(path: Path, names: list[str], together: str | None) -> dict[str, str]:
    """Under their classes, or under "" if there is one for all."""
    found = []
    for model, name in find_names([together] if together else _JOINT, names).items():
        if name or len(_by_class(model, names)) > 1:
            found.append({"": name} if name else _by_class(model, names))
    if len(found) != 1:
        wanted = repr(together) if together else "that is clearly the joint model's"
        raise FedworthError(f"{path} has no column {wanted} among {listed(names)}. Name it with --together.")
    return found[0]


def _member_columns(path: Path, member: str, names: list[str], classes: list[str]) -> dict[str, str]:
    if name := find_names([member], names)[member]:
        return {"": name}
    own = _by_class(member, names)
    found = find_names(classes, own)
    if lacking := [each for each, spelling in found.items() if spelling is None]:
        which = f" and the class {lacking[0]!r}" if any(found.values()) else ""
        raise FedworthError(f"{path} has no column for the member {member!r}{which} among {listed(names)}.")
    return {each: own[str(spelling)] for each, spelling in found.items()}


def _read(table: Table, columns: dict[str, str], classes: Names | None) -> Any:
    if "" in columns:
        return table.labels(columns[""], classes)
    return pd.DataFrame({each: table.labels(name, None) for each, name in columns.items()})
