"""The server's utility against the threshold, and against the rate."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from fedworth.crowd.curve import Groups
from fedworth.crowd.pilot import Pilot
from fedworth.crowd.planning import Plan
from fedworth.crowd.threshold import Threshold
from fedworth.errors import FedworthError, refusing
from fedworth.files import check_writable

BLUE, ORANGE, GREY = "#0072b2", "#d55e00", "#777777"
_FORMATS = (".png", ".svg", ".pdf")


def plot_threshold(best: Threshold) -> Figure:
    thetas = np.union1d(np.linspace(max(best.low - 0.02, 0), min(best.high + 0.02, 1), 1000), [best.theta])
    figure, (top, bottom) = _panels("Threshold θ (smaller is stricter)")
    top.plot(thetas, best.utility(thetas), color=BLUE)
    bottom.plot(thetas, best.participation(thetas), color=BLUE)
    label = f"{'Best under the cap' if best.capped else 'Best'}: θ = {best.theta:.4g}"
    _mark(top, bottom, best.theta, best.objective, best.participants, label)
    return figure


def plot_rates(plan: Plan) -> Figure:
    offers, entries = plan.offers, plan.offers.entries
    low, high = entries[0], 1.25 * max(plan.rate, min(entries[-1], 2 * plan.rate))
    # Each entry is a jump, drawn exactly where there are few enough to see.
    jumps = entries[entries < high] if len(entries) <= 300 else entries[:1]
    grid = np.linspace(low, high, 400 if len(entries) <= 100_000 else 60)
    rates = np.unique(np.concatenate([grid, jumps, np.nextafter(jumps, 0), [plan.rate]]))
    rates = rates[rates >= low]
    pilot = offers.worth if isinstance(offers.worth, Pilot) else None
    figure, (top, *middle, bottom) = _panels("Reward rate", *([f"Expected {pilot.metric}"] if pilot else []))
    counts = np.array([offers.admitted(rate) for rate in rates])
    top.plot(rates, [offers.utility(rate) for rate in rates], color=BLUE)
    bottom.plot(rates, counts, color=BLUE)
    if pilot and plan.forecast:
        groups = Groups.growing(plan.market.data[offers.order])[counts - 1]
        expected, *ends = pilot.scores(plan.market, groups)
        middle[0].plot(rates, expected, color=BLUE)
        middle[0].fill_between(rates, *ends, color=BLUE, alpha=0.2, linewidth=0)
        middle[0].plot(plan.rate, plan.forecast.score, "o", color=ORANGE)
    if plan.budget is not None and (limit := offers.highest_within(plan.budget, plan.rate, high)) < high:
        _shade(figure, limit, high, ORANGE, "Over the budget")
    if (enough := entries[plan.min_devices - 1]) > low:
        _shade(figure, low, enough, GREY, "Too few devices")
    _mark(top, bottom, plan.rate, plan.utility, int(plan.admitted.sum()), f"The plan: rate {plan.rate:.4g}")
    return figure


def check_picture(path: Path, overwrite: bool) -> None:
    if path.suffix.lower() not in _FORMATS:
        raise FedworthError(f"Cannot draw {path}: its name must end in one of {', '.join(_FORMATS)}.")
    check_writable(path, overwrite)


def save_picture(figure: Figure, path: Path, *, overwrite: bool = False) -> None:
    with refusing(f"Cannot write {path}", OSError):
        check_picture(path, overwrite)
        figure.savefig(path, dpi=110)


def tidy(axes: Any) -> None:
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)


def _panels(across: str, *between: str) -> tuple[Figure, list[Any]]:
    labels = ["Server's utility", *between, "Devices admitted"]
    figure = Figure(figsize=(6.4, 4.4 + 1.6 * len(between)), layout="constrained")
    panels = list(figure.subplots(len(labels), sharex=True, height_ratios=[2, *[1.5] * len(between), 1]))
    for axes, label in zip(panels, labels, strict=True):
        axes.set(ylabel=label)
        tidy(axes)
    panels[-1].set(xlabel=across)
    panels[-1].locator_params("y", integer=True)
    figure.align_ylabels()
    return figure, panels


def _shade(figure: Figure, low: float, high: float, colour: str, label: str) -> None:
    for axes in figure.axes:
        axes.axvspan(low, high, color=colour, alpha=0.12, linewidth=0, label=label)


def _mark(top: Any, bottom: Any, place: float, utility: float, count: float, label: str) -> None:
    top.plot(place, utility, "o", color=ORANGE, label=label)
    bottom.plot(place, count, "o", color=ORANGE)
    top.figure.legend(*top.get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False)
