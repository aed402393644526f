"""The pictures of the paper's experiment and the fidelity study."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from fedworth.studies.paper import POOLED, ROUNDS, TRUTH
from fedworth.studies.referee import WITHOUT_SOLOS

_COLOURS = {
    TRUTH: "#000000",
    POOLED: "#8c6d31",
    "OR": "#f0b67f",
    "Adjusted OR": "#e69f00",
    "or": "#e69f00",
    "OR-TMC": "#d55e00",
    "mr": "#d55e00",
    "Adjusted OR-TMC": "#cc79a7",
    "gtg-shapley": "#cc79a7",
    "replay": "#0072b2",
    "blend": "#009e73",
    WITHOUT_SOLOS: "#9ccbe8",
    "equal": "#bbbbbb",
    "by size": "#777777",
}


def plot_paper(summary: pd.DataFrame, folder: Path, caption: str) -> None:
    shortcuts = summary[~summary["method"].isin([TRUTH, POOLED])]
    # OR and Adjusted OR differ only in time.
    last = summary[(summary["rounds"] == ROUNDS[-1]) & (summary["method"] != "OR")]
    errors = last[~last["method"].isin([TRUTH, POOLED])]
    for name, table, column, label in [
        ("time", shortcuts, "seconds", "Seconds"),
        ("aed", errors, "aed", "Average distance from retraining"),
        ("med", errors, "med", "Largest distance from retraining"),
        ("permutations", last, "permutations", "Permutations until it stopped"),
    ]:
        panels = list(table.dropna(subset=column).groupby(["clients", "rounds"]))
        if panels:
            figure, axes = _grid(-(-len(panels) // 2), min(2, len(panels)))
            for ((clients, rounds), panel), axis in zip(panels, axes, strict=False):
                _bars(axis, panel, "case", column, f"{clients} clients, {rounds} rounds", label)
            _save(figure, folder / f"paper-{name}.png", caption)

    settings = list(last.groupby(["clients", "case"], sort=False))
    figure, axes = _grid(last["clients"].nunique(), last["case"].nunique(), width=3.2)
    for ((clients, case), panel), axis in zip(settings, axes, strict=True):
        for method, shares in zip(panel["method"], panel["shares"], strict=True):
            width = 2.5 if method == TRUTH else 1.2
            axis.plot(range(1, len(shares) + 1), shares, ".-", label=method, color=_COLOURS[method], lw=width)
        axis.set(title=f"{case}, {clients} clients", xlabel="Client", xticks=range(1, len(shares) + 1))
    figure.supylabel("Standardised value", fontsize="medium")
    _save(figure, folder / "paper-values.png", caption)


def plot_fidelity(errors: pd.DataFrame, folder: Path, caption: str) -> None:
    panels = list(errors.groupby("regime", sort=False))
    figure, axes = _grid(len(panels), 1, width=10)
    for (regime, panel), axis in zip(panels, axes, strict=True):
        _bars(axis, panel, "split", "misallocated", f"Taking part: {regime}", "Part of the pot misallocated")
        axis.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    _save(figure, folder / "fidelity.png", caption)


def _grid(rows: int, columns: int, width: float = 7) -> tuple[Figure, Sequence[Axes]]:
    figure = Figure(figsize=(width * columns, 3.2 * rows + 0.9), layout="constrained")
    axes = figure.subplots(rows, columns, squeeze=False).ravel().tolist()
    for axis in axes:
        axis.spines[["top", "right"]].set_visible(False)
    return figure, axes


def _bars(axis: Axes, table: pd.DataFrame, group: str, column: str, title: str, label: str) -> None:
    means = table.pivot_table(column, group, "method", sort=False)
    places, width = np.arange(len(means)), 0.8 / len(means.columns)
    for offset, method in enumerate(means.columns):
        axis.bar(
            places - 0.4 + (offset + 0.5) * width, means[method], width, label=method, color=_COLOURS[method]
        )
    axis.set(title=title, ylabel=label, xticks=places, xticklabels=means.index)


def _save(figure: Figure, path: Path, caption: str) -> None:
    handles, labels = figure.axes[0].get_legend_handles_labels()
    figure.legend(
        handles, labels, loc="outside lower center", ncols=len(labels), frameon=False, fontsize="small"
    )
    figure.suptitle(caption, fontsize="medium")
    figure.savefig(path, dpi=100)
