"""The Crowd-FL paper's experiment: the devices that the incentive admits, against as many at random.

The paper gives 20 devices, i.i.d. data, 5 epochs, batches of 20 and the rate 0.01. It leaves open
the model (here softmax regression), the devices' θ (uniform from 0.1 to 0.9, with the threshold of
equation 5), and what θ does to training, for which every reading in `READINGS` is run.
"""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure
from scipy import stats
from torch import Tensor

from fedworth import progress
from fedworth.crowd import optimal_accuracy
from fedworth.crowd.plots import BLUE, ORANGE, tidy
from fedworth.errors import FedworthError
from fedworth.simulation import Data

DEVICES, EPOCHS, BATCH, RATE, TARGET = 20, 5, 20, 0.01, 0.8
LOW, HIGH = 0.1, 0.9
GROUPS = {"incentive": BLUE, "random": ORANGE}


@dataclass(frozen=True)
class Reading:
    name: str
    whole_epochs: bool  # or else an "epoch" is one minibatch
    theta_sets_work: bool  # in proportion to ln(1/θ), and in full at θ = LOW
    rounds: int
    quick_rounds: int

    def steps(self, thetas: Any, rows: int) -> Any:
        """Each device's minibatches in a round, on average."""
        full = EPOCHS * (math.ceil(rows / BATCH) if self.whole_epochs else 1)
        return full * (np.log(thetas) / math.log(LOW) if self.theta_sets_work else np.ones_like(thetas))


READINGS = (
    Reading("5 epochs for all, as printed", True, False, 8, 4),
    Reading("up to 5 epochs, by θ", True, True, 8, 4),
    Reading("5 minibatches for all", False, False, 120, 80),
    Reading("up to 5 minibatches, by θ", False, True, 120, 80),
)


def reproduce(data: Data, out: Path, *, quick: bool, seed: int) -> list[str]:
    """Write crowd-accuracy.csv, crowd-rounds.csv and crowd-accuracy.png, and return the findings."""
    seeds, train_rows, test_rows = (5, 8000, 2000) if quick else (10, None, None)
    if len(data.train[1]) < DEVICES:
        raise FedworthError(f"The Crowd-FL experiment needs a training row for each of {DEVICES} devices.")
    threshold = optimal_accuracy(DEVICES, low=LOW, high=HIGH).theta
    tested = np.random.default_rng(seed).permutation(len(data.test[1]))[:test_rows]
    test = data.test[0][tested].flatten(1).float(), data.test[1][tested]
    records = []
    with progress.task("Crowd-FL", seeds * len(READINGS)) as advance:
        for repeat in range(seeds):
            rng = np.random.default_rng([seed, repeat])
            dealt = rng.permutation(len(data.train[1]))[:train_rows]
            holdings = dealt[: len(dealt) // DEVICES * DEVICES].reshape(DEVICES, -1)
            thetas = rng.uniform(LOW, HIGH, DEVICES)
            admitted = np.flatnonzero(thetas <= max(threshold, thetas.min()))
            groups = {"incentive": admitted, "random": rng.choice(DEVICES, len(admitted), replace=False)}
            for reading in READINGS:
                steps = reading.steps(thetas, holdings.shape[1])
                rounds = reading.quick_rounds if quick else reading.rounds
                for group, members in groups.items():
                    curve = _fedavg(data, test, holdings[members], steps[members], rounds, rng)
                    records += [
                        (reading.name, group, repeat, len(members), *point) for point in enumerate(curve, 1)
                    ]
                advance(1)

    curves = pd.DataFrame(records, columns=["reading", "group", "seed", "devices", "round", "accuracy"])
    runs = curves.assign(round=curves["round"].where(curves.accuracy >= TARGET))
    summary = runs.groupby(["reading", "group", "seed", "devices"], sort=False, as_index=False).agg(
        rounds_to_80=("round", "min"), final_accuracy=("accuracy", "last")
    )
    curves.to_csv(out / "crowd-accuracy.csv", index=False)
    summary.to_csv(out / "crowd-rounds.csv", index=False)
    _plot(curves, seeds).savefig(out / "crowd-accuracy.png", dpi=100)
    return [
        f"Crowd-FL: softmax regression on {DEVICES} devices of {holdings.shape[1]:,} rows, "
        f"over {seeds} seeds. The threshold {threshold:.3f} admits {summary.devices.mean():.1f} "
        "on average. The paper reports 80% in about 40 rounds, against over 50 for random selection.",
        *(_finding(str(name), runs) for name, runs in summary.groupby("reading", sort=False)),
        f"Each θ is uniform from {LOW} to {HIGH}. 'By θ', a device's steps go with ln(1/θ). That is our "
        "assumption, and it builds a gain in: the admitted devices are those that take more steps.",
    ]


def _fedavg(
    data: Data, test: tuple[Tensor, Tensor], holdings: Any, steps: Any, rounds: int, rng: np.random.Generator
) -> list[float]:
    """Test accuracy after each round. All devices step together, and one that has finished stands still."""
    inputs, labels = data.train[0].flatten(1), data.train[1]
    devices = len(holdings)
    weight, bias, curve = torch.zeros(data.classes, inputs.shape[1]), torch.zeros(data.classes, 1), []
    for _ in range(rounds):
        weights, biases = weight.repeat(devices, 1, 1), bias.repeat(devices, 1, 1)
        taken = torch.from_numpy(np.floor(steps + rng.random(devices)))  # rounded without bias
        batches: list[Tensor] = []
        for step in range(int(taken.max())):
            batches = batches or list(torch.from_numpy(rng.permuted(holdings, axis=1)).split(BATCH, 1))[::-1]
            batch = batches.pop()
            x = inputs.index_select(0, batch.flatten()).float().view(*batch.shape, -1)
            errors = torch.baddbmm(biases, weights, x.mT).softmax(1)
            errors -= torch.nn.functional.one_hot(labels[batch], data.classes).mT
            errors *= (step < taken)[:, None, None] * (RATE / batch.shape[1])
            weights.baddbmm_(errors, x, alpha=-1)
            biases -= errors.sum(2, keepdim=True)
        weight, bias = weights.mean(0), biases.mean(0)
        curve.append(float(((test[0] @ weight.T + bias.T).argmax(1) == test[1]).double().mean()))
    return curve


def _finding(reading: str, runs: pd.DataFrame) -> str:
    incentive, random = (runs[runs.group == group].set_index("seed") for group in GROUPS)
    lead = 100 * (incentive.final_accuracy - random.final_accuracy)
    margin = stats.t.ppf(0.975, len(lead) - 1) * lead.std() / math.sqrt(len(lead))
    verdict = "a gain" if lead.mean() > margin else "a loss" if lead.mean() < -margin else "no clear gain"
    return (
        f"With {reading}: {verdict} in accuracy. Rounds to 80%: {_rounds(incentive)} with the "
        f"incentive, {_rounds(random)} at random. "
        f"Final accuracy: {incentive.final_accuracy.mean():.1%} against "
        f"{random.final_accuracy.mean():.1%} ({lead.mean():+z.2f} ± {margin:.2f} points, 95% interval)."
    )


def _rounds(runs: pd.DataFrame) -> str:
    """The median, which stands even if some seeds never get there."""
    median = runs.rounds_to_80.fillna(math.inf).median()
    return f"a median of {median:g}" if median < math.inf else "more than were run"


def _plot(curves: pd.DataFrame, seeds: int) -> Figure:
    figure = Figure(figsize=(9, 6), layout="constrained")
    figure.suptitle(f"Incentive against random selection: mean and range of {seeds} seeds")
    for axes, reading in zip(figure.subplots(2, 2).flat, READINGS, strict=True):
        for (group, colour), line in zip(GROUPS.items(), ("-", "--"), strict=True):
            chosen = curves[(curves.reading == reading.name) & (curves.group == group)]
            band = 100 * chosen.groupby("round").accuracy.agg(["mean", "min", "max"])
            axes.plot(band.index, band["mean"], line, color=colour, label=group.capitalize())
            axes.fill_between(band.index, band["min"], band["max"], color=colour, alpha=0.2, linewidth=0)
        axes.axhline(100 * TARGET, color="black", linewidth=0.6, linestyle=":")
        axes.set(title=reading.name[0].upper() + reading.name[1:], xlabel="Round", ylabel="Test accuracy (%)")
        axes.locator_params("x", integer=True)
        tidy(axes)
    figure.axes[0].legend(frameon=False, loc="center right")
    return figure
