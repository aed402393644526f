"""Tables in and out: measured accuracies, training rows, and a plan's devices."""

import csv
import io
import unicodedata
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedworth.clients import Client
from fedworth.crowd.domains import (
    DEVICE_ALIASES,
    ROWS_ALIASES,
    UNIT,
    Floats,
    device_names,
    names_in,
    row_counts,
)
from fedworth.crowd.planning import Plan
from fedworth.crowd.training import Fit
from fedworth.errors import FedworthError, refusing
from fedworth.files import check_writable, write_atomically
from fedworth.sheets import Sheet, read_sheet

_STATUSES = ("declines", "too coarse", "admitted")
_THETA = {"theta": ["θ", "θ_k", "theta_k", "local accuracy", "relative accuracy"]}


def read_accuracies(path: Path) -> Floats:
    """The column `theta` of a table with a row for each device."""
    sheet = read_sheet(path, ["theta"], {**_THETA, **DEVICE_ALIASES})
    device_names(sheet)  # refuses a device that is counted twice
    return UNIT.column(sheet, "theta")


def read_pilot_rows(path: Path) -> dict[Client, float]:
    """The rows that each member of a pilot trained on."""
    aliases = {**ROWS_ALIASES, "device": [*DEVICE_ALIASES["device"], "member"]}
    sheet = read_sheet(path, ["device", "rows"], aliases)
    return dict(zip(device_names(sheet), row_counts(sheet).tolist(), strict=True))


def read_asked(path: Path) -> dict[str, float]:
    """Each device's θ. Of a saved plan, only the admitted devices count."""
    sheet = read_sheet(path, ["device", "theta"], {**_THETA, **DEVICE_ALIASES})
    statuses = sheet.text("status") if "status" in sheet else ["admitted"] * len(sheet)
    for index, status in enumerate(statuses):
        if status.lower() not in _STATUSES:
            raise sheet.refusal(index, "status", f"{status!r} is none of: {', '.join(_STATUSES)}.")
    rows = zip(device_names(sheet), UNIT.column(sheet, "theta").tolist(), statuses, strict=True)
    return {_unguarded(name): theta for name, theta, status in rows if status.lower() == "admitted"}


def device_columns(plan: Plan, places: NDArray[np.intp] | None = None) -> dict[str, list[Any]]:
    """The plan's table, for all devices or those at `places`."""
    columns = {
        "device": np.array(plan.market.names, dtype=object),
        "status": np.array(_STATUSES, dtype=object)[plan.joins.astype(int) + plan.admitted],
        "theta": plan.thetas,
        "reward": plan.rewards,
        "profit": plan.profits,
        "lowest_rate": plan.offers.device_rates,
    }
    return {name: (column if places is None else column[places]).tolist() for name, column in columns.items()}


def check_table(path: Path, overwrite: bool) -> None:
    if path.suffix.lower() != ".csv":
        raise FedworthError(f"A plan is saved as CSV, so the name {path} must end in .csv.")
    check_writable(path, overwrite)


def save_plan(plan: Plan, path: Path, *, overwrite: bool = False) -> None:
    """Write every device's row as CSV."""
    columns, text = device_columns(plan), io.StringIO()
    columns["device"] = [_guarded(str(name)) for name in columns["device"]]
    writer = csv.writer(text)
    writer.writerow(columns)
    writer.writerows(zip(*columns.values(), strict=True))
    with refusing(f"Cannot write {path}", OSError):
        check_table(path, overwrite)
        write_atomically(path, text.getvalue())


def _guarded(name: str) -> str:
    """An apostrophe keeps a spreadsheet from running a name as a formula."""
    return f"'{name}" if name.lstrip("'").startswith(("=", "+", "-", "@", "\t", "\r")) else name


def _unguarded(name: str) -> str:
    return name[1:] if _guarded(name[1:]) == name else name


@dataclass(frozen=True)
class Rows:
    """Training rows by device. Features are standardised, as CoCoA+ is slow on unlike scales."""

    devices: dict[str, tuple[Floats, Floats]]
    features: list[str]
    means: Floats
    scales: Floats
    offset: float  # taken off a regression's labels, so that the penalty leaves its intercept alone
    classes: list[str]  # of an SVM: the negative, then the positive

    def coefficients(self, fit: Fit) -> tuple[dict[str, float], float]:
        """The weights and the intercept, in the table's own units."""
        weights = fit.weights / self.scales
        intercept = fit.intercept + self.offset - float(weights @ self.means)
        return dict(zip(self.features, weights.tolist(), strict=True)), intercept


def read_rows(path: Path, device: str, label: str, hinge: bool, only: dict[str, float] | None = None) -> Rows:
    """Every column besides `device` and `label` is a feature. `only` names the devices to keep."""
    sheet = read_sheet(path, [device, label])
    features = [name for name in sheet.columns if name not in (sheet.name(device), sheet.name(label))]
    if not features:
        raise FedworthError(f"{path} has no feature columns besides {device!r} and {label!r}.")
    inputs = np.column_stack([sheet.numbers(name) for name in features])
    labels, classes = _two_classes(sheet, label) if hinge else (sheet.numbers(label), [])
    held: dict[str, list[int]] = {}
    for index, name in enumerate(names_in(sheet, device)):
        if only is None or name in only:
            held.setdefault(name, []).append(index)
    if not held:
        raise FedworthError(f"{path} has no rows of any admitted device.")
    kept = np.concatenate(list(held.values()))
    means, offset = inputs[kept].mean(0), 0.0 if hinge else float(labels[kept].mean())
    scales = np.where(np.ptp(inputs[kept], axis=0) > 0, inputs[kept].std(0), 1)
    devices = {name: ((inputs[rows] - means) / scales, labels[rows] - offset) for name, rows in held.items()}
    return Rows(devices, features, means, scales, offset, classes)


def _two_classes(sheet: Sheet, label: str) -> tuple[Floats, list[str]]:
    cells: Any
    try:
        cells = sheet.numbers(label)
    except FedworthError:
        cells = [unicodedata.normalize("NFKC", text).casefold() for text in sheet.text(label)]
    _, firsts, codes = np.unique(cells, return_index=True, return_inverse=True)
    texts = sheet.text(label)
    if len(firsts) > 2:
        first, second, third = sorted(firsts.tolist())[:3]
        problem = f"{texts[third]!r} is a third class after {texts[first]!r} and {texts[second]!r}."
        raise sheet.refusal(third, label, f"{problem} An SVM separates two.")
    if len(firsts) < 2:
        raise FedworthError(f"Every label in {sheet.path} is {texts[0]!r}, and an SVM needs two classes.")
    return codes.astype(np.float64), [texts[first] for first in firsts]
