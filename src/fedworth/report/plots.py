"""The report's pictures."""

from collections import Counter, defaultdict

import numpy as np
from matplotlib.ticker import MaxNLocator

from fedworth.results import Result
from fedworth.results.figures import BLUE, INK, MOST_NAMED, PALE, Plot, canvas, fonts
from fedworth.text import legible


def score_by_size(result: Result) -> Plot:
    """The mean, lowest and highest score of the coalitions scored."""
    scores = defaultdict(list)
    for name, utility in result.utilities.items():
        scores[int(name, 16).bit_count()].append(utility if result.higher_is_better else -utility)
    sizes = sorted(scores)
    low, mean, high = ([summary(scores[size]) for size in sizes] for summary in (np.min, np.mean, np.max))
    plot, axes = canvas("sizes", 2.9)
    axes.fill_between(sizes, low, high, color=PALE, linewidth=0)
    axes.plot(sizes, mean, color=BLUE, marker="o" if len(sizes) <= MOST_NAMED else "", markersize=4)
    axes.xaxis.set_major_locator(MaxNLocator(7, integer=True))
    axes.set_xlabel("Members in the group")
    axes.set_ylabel(legible(result.metric or "utility").capitalize(), parse_math=False, family=fonts())
    return plot


def turnout(result: Result) -> Plot:
    """How many members took part in each round."""
    present = {(entry.member, number) for entry in result.attendance for number in entry.rounds}
    counts, rounds = Counter(number for _, number in present), np.arange(1, (result.rounds or 0) + 1)
    plot, axes = canvas("turnout", 2.9)
    heights = [counts[number] for number in rounds.tolist()]
    if len(rounds) <= MOST_NAMED:
        axes.bar(rounds, heights, 0.75, color=BLUE)
    else:
        axes.stairs(heights, np.arange(len(rounds) + 1) + 0.5, color=BLUE, fill=True)
    axes.axhline(len(result.members), color=INK, linewidth=0.8, linestyle="--")
    axes.set(xlabel="Round", ylabel="Members present", xlim=(0.4, len(rounds) + 0.6))
    axes.set_ylim(0, 1.08 * len(result.members))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    return plot
