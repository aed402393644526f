"""Pictures of a result, sized to stay readable on a phone."""

import io
import re
import unicodedata
import warnings
from collections import Counter, defaultdict
from functools import cache

import numpy as np
from matplotlib import font_manager, rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fedworth.results import Result
from fedworth.text import legible

_INK, _BLUE, _PALE, _RED = "#4a5560", "#0b6aa8", "#c5dcec", "#b4442c"
_MOST_NAMED = 30
_LONGEST_NAME = 24
_WIDE_FONTS = ("Noto Sans CJK JP", "Noto Sans CJK SC", "Microsoft YaHei", "PingFang SC", "Arial Unicode MS")


class Plot(Figure):
    """A figure that a notebook shows without pyplot."""

    def _repr_svg_(self) -> str:
        return self.svg()

    def svg(self) -> str:
        """Text stays text, so the browser draws it in a font that has every letter."""
        out = io.StringIO()
        with (
            rc_context({"svg.fonttype": "none", "svg.hashsalt": self.get_label()}),
            warnings.catch_warnings(),
        ):
            warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
            self.savefig(out, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
        text = out.getvalue()
        # Inside a page, the picture's own style would apply to all, and its group ids would repeat.
        text = re.sub(r"<style.*?</style>", "", text[text.index("<svg") :], count=1, flags=re.DOTALL)
        return re.sub(r'<g id="[^"]*"', "<g", text)


def values(result: Result) -> Plot:
    """Each value with its 95% interval, the largest first."""
    members = sorted(result.members, key=lambda member: -member.value)
    named = len(members) <= _MOST_NAMED
    plot, axes = _canvas("values", 0.9 + 0.27 * len(members) if named else 2.9)
    places, heights = np.arange(1, len(members) + 1), np.array([member.value for member in members])
    low, high = np.array([member.interval for member in members]).T
    label = legible(f"Value ({result.metric})" if result.metric else "Value")
    if named:
        axes.barh(places, heights, 0.62, color=[_RED if height < 0 else _BLUE for height in heights])
        axes.hlines(places, low, high, color="#111111", linewidth=1.2)
        axes.axvline(0, color=_INK, linewidth=0.8)
        names = [_shortened(legible(member.client)) for member in members]
        axes.set_yticks(places, names, parse_math=False, usetex=False, family=_fonts())
        axes.set_ylim(len(members) + 0.6, 0.4)
        axes.xaxis.set_major_locator(MaxNLocator(4))
        axes.set_xlabel(label, parse_math=False, family=_fonts())
    else:
        axes.fill_between(places, low, high, color=_PALE, linewidth=0)
        axes.plot(places, heights, color=_BLUE)
        axes.axhline(0, color=_INK, linewidth=0.8)
        axes.set_xlabel("Members, by rank")
        axes.set_ylabel(label, parse_math=False, family=_fonts())
    return plot


def score_by_size(result: Result) -> Plot:
    """The mean, lowest and highest score of the coalitions scored."""
    scores = defaultdict(list)
    for name, utility in result.utilities.items():
        scores[int(name, 16).bit_count()].append(utility if result.higher_is_better else -utility)
    sizes = sorted(scores)
    low, mean, high = ([summary(scores[size]) for size in sizes] for summary in (np.min, np.mean, np.max))
    plot, axes = _canvas("sizes", 2.9)
    axes.fill_between(sizes, low, high, color=_PALE, linewidth=0)
    axes.plot(sizes, mean, color=_BLUE, marker="o" if len(sizes) <= _MOST_NAMED else "", markersize=4)
    axes.xaxis.set_major_locator(MaxNLocator(7, integer=True))
    axes.set_xlabel("Members in the coalition")
    axes.set_ylabel(legible(result.metric or "utility").capitalize(), parse_math=False, family=_fonts())
    return plot


def turnout(result: Result) -> Plot:
    """How many members took part in each round."""
    present = {(entry.member, number) for entry in result.attendance for number in entry.rounds}
    counts, rounds = Counter(number for _, number in present), np.arange(1, (result.rounds or 0) + 1)
    plot, axes = _canvas("turnout", 2.9)
    heights = [counts[number] for number in rounds.tolist()]
    if len(rounds) <= _MOST_NAMED:
        axes.bar(rounds, heights, 0.75, color=_BLUE)
    else:
        axes.stairs(heights, np.arange(len(rounds) + 1) + 0.5, color=_BLUE, fill=True)
    axes.axhline(len(result.members), color=_INK, linewidth=0.8, linestyle="--")
    axes.set(xlabel="Round", ylabel="Members present", xlim=(0.4, len(rounds) + 0.6))
    axes.set_ylim(0, 1.08 * len(result.members))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    return plot


def _canvas(name: str, height: float) -> tuple[Plot, Axes]:
    plot = Plot(figsize=(4.4, height), layout="constrained", facecolor="white")
    plot.set_label(name)
    axes = plot.add_subplot()
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color(_INK)
    axes.tick_params(color=_INK)
    return plot, axes


def _shortened(name: str) -> str:
    """Both ends are kept, since long names often differ only in the last letters."""
    half = _LONGEST_NAME // (4 if "W" in map(unicodedata.east_asian_width, name) else 2)
    return name if len(name) <= 2 * half else f"{name[: half - 1]}…{name[-half:]}"


@cache
def _fonts() -> list[str]:
    installed = {font.name for font in font_manager.fontManager.ttflist}
    return ["DejaVu Sans", *(name for name in _WIDE_FONTS if name in installed), "sans-serif"]
