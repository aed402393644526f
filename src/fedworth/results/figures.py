"""The picture of the values, and what all pictures share. They are sized to stay readable on a phone."""

import io
import re
import unicodedata
import warnings
from collections.abc import Sequence
from functools import cache

import numpy as np
from matplotlib import font_manager, rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fedworth.results.labels import short_labels, told_apart
from fedworth.results.parts import Member
from fedworth.text import legible

INK, BLUE, PALE, _RED = "#4a5560", "#0b6aa8", "#c5dcec", "#b4442c"
MOST_NAMED = 30
_LONGEST_NAME, _MOST_BARS = 24, 100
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


def value_plot(members: Sequence[Member], metric: str | None) -> Plot:
    """Each value with its 95% interval, the largest first."""
    members = sorted(members, key=lambda member: -member.value)
    named = len(members) <= _MOST_BARS
    plot, axes = canvas(
        "values", 0.9 + min(0.27, max(0.18, 8 / len(members))) * len(members) if named else 2.9
    )
    places, heights = np.arange(1, len(members) + 1), np.array([member.value for member in members])
    low, high = np.array([member.interval for member in members]).T
    label = legible(f"Value ({metric})" if metric else "Value")
    if named:
        axes.barh(places, heights, 0.62, color=[_RED if height < 0 else BLUE for height in heights])
        axes.hlines(places, low, high, color="#111111", linewidth=1.2)
        axes.axvline(0, color=INK, linewidth=0.8)
        names = _labels([legible(member.client) for member in members])
        axes.set_yticks(places, names, parse_math=False, usetex=False, family=fonts())
        axes.set_ylim(len(members) + 0.6, 0.4)
        axes.xaxis.set_major_locator(MaxNLocator(4))
        axes.set_xlabel(label, parse_math=False, family=fonts())
    else:
        axes.fill_between(places, low, high, color=PALE, linewidth=0)
        axes.plot(places, heights, color=BLUE)
        axes.axhline(0, color=INK, linewidth=0.8)
        axes.set_xlabel("Members, by rank")
        axes.set_ylabel(label, parse_math=False, family=fonts())
    return plot


def canvas(name: str, height: float) -> tuple[Plot, Axes]:
    plot = Plot(figsize=(4.4, height), layout="constrained", facecolor="white")
    plot.set_label(name)
    axes = plot.add_subplot()
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color(INK)
    axes.tick_params(color=INK)
    return plot, axes


def _labels(names: list[str]) -> list[str]:
    full, halved = (short_labels(names, most, "…") for most in (_LONGEST_NAME, _LONGEST_NAME // 2))
    wide = ["W" in map(unicodedata.east_asian_width, name) for name in names]
    return told_apart([halved[i] if wide[i] else full[i] for i in range(len(names))], names, " #")


@cache
def fonts() -> list[str]:
    installed = {font.name for font in font_manager.fontManager.ttflist}
    return ["DejaVu Sans", *(name for name in _WIDE_FONTS if name in installed), "sans-serif"]
