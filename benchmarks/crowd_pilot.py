"""Offers planned from a pilot of six devices, against training with those of twenty who accept.

Usage: python benchmarks/crowd_pilot.py MNIST_FOLDER CENSUS_CSV [--only usual short skewed no-solo rounds]

CENSUS_CSV is UCI Adult, with the label in the column `rich` and capital in `gain` and `loss`.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import torch

import fedworth
from fedworth import crowd
from fedworth.architectures import perceptron
from fedworth.simulation import Data, Federation, Retrain, Training, load_data

DEVICES, PILOT, MEAN_ROWS, SEEDS = 20, 6, 300, range(5)
POINT_WORTHS = (1, 10, 100)
USUAL = Training(rounds=10, epochs=5, batch=32, rate=0.1)
# The training, the Dirichlet concentration of the devices' classes, and whether the pilot has solo runs.
SETTINGS = {
    "usual": (USUAL, None, True),
    "short": (Training(rounds=10, epochs=3, batch=32, rate=0.02), None, True),
    "skewed": (USUAL, 1.0, True),
    "no-solo": (USUAL, None, False),
}


def read_census(path, test_rows=8000):
    table = pd.read_csv(path)
    labels = torch.tensor(table.pop("rich").to_numpy())
    table[["gain", "loss"]] = np.log1p(table[["gain", "loss"]])
    numbers = table.select_dtypes("number")
    table[numbers.columns] = (numbers - numbers.mean()) / numbers.std()
    inputs = torch.tensor(pd.get_dummies(table).to_numpy(np.float32))
    return Data((inputs[:-test_rows], labels[:-test_rows]), (inputs[-test_rows:], labels[-test_rows:]))


def draw(data, concentration, seed):
    """A market with log-normal sizes and unrelated costs, and each device's rows."""
    rng, (inputs, labels) = np.random.default_rng(seed), data.train
    sizes = rng.lognormal(0, 0.7, DEVICES)
    sizes = (sizes / sizes.mean() * MEAN_ROWS).astype(int)
    costs = [rng.uniform(*ends, DEVICES) for ends in [(0.1, 1), (1, 5), (0.1, 0.5)]]
    held, free = {}, np.ones(len(labels))
    for number, size in enumerate(sizes, 1):
        odds = free * (rng.dirichlet([concentration] * data.classes)[labels.numpy()] if concentration else 1)
        rows = rng.choice(len(labels), size, replace=False, p=odds / odds.sum())
        held[f"device-{number}"], free[rows] = (inputs[rows], labels[rows]), 0
    return crowd.Market(*costs, list(held), rows=sizes), held


def shortfall(utility, best):
    """As a percentage, which has no meaning if even the best offer loses money."""
    return 100 * (1 - utility / best) if best > 0 else np.inf


def trial(data, metric, training, concentration, solo, seed):
    """A row of figures for each worth of a point."""
    market, held = draw(data, concentration, seed)
    torch.manual_seed(seed)
    model = perceptron(data.train[0].shape[1:], data.classes)
    pilot, everyone = (
        Federation(model, dict(list(held.items())[:count]), data.test, training, seed=seed, device="cpu")
        for count in (PILOT, DEVICES)
    )
    with tempfile.TemporaryDirectory() as folder:
        result = fedworth.value(pilot.record(Path(folder, "run"), solo=solo), model, data.test, metric=metric)

    # A rate admits the cheapest so many devices, so 20 trainings give the outcome of every rate.
    entries = np.sort(market.entry_rates)
    groups = torch.tensor(market.entry_rates <= entries[:, None])
    scores = Retrain(everyone, metric).utilities(groups)[:, 0].numpy()
    grid = [crowd.plan(market, rate) for rate in np.union1d(entries, np.geomspace(*entries[[0, -1]], 200))]

    def real(plan, point_worth):
        return point_worth * 100 * (scores[plan.admitted.sum() - 1] - result.nobody) - plan.total_cost

    for point_worth in POINT_WORTHS:
        try:
            plan = crowd.plan(market, pilot=crowd.Pilot(result, point_worth))
        except fedworth.FedworthError as refusal:
            print(f"  Seed {seed} at {point_worth} a point counts as no utility and out of range. {refusal}")
            yield {"point": point_worth, "short by %": 100, "in range": 0}
            continue
        best, forecast = max(real(offer, point_worth) for offer in grid), plan.forecast
        score = scores[plan.admitted.sum() - 1]
        offers = {"short by %": plan, "one device %": grid[0], "everyone %": grid[-1]}
        yield {
            "point": point_worth,
            **{name: shortfall(real(offer, point_worth), best) for name, offer in offers.items()},
            "admitted": plan.admitted.sum(),
            "in range": int(forecast.low <= score <= forecast.high),
            "error, points": 100 * abs(forecast.score - score),
            "half range, points": 50 * (forecast.high - forecast.low),
        }


def rounds(data, loss, penalty):
    """The rounds of CoCoA+ on all devices, over those that equation 3 gives with the pilot's constant."""
    for seed in SEEDS:
        held = {name: (x.numpy(), y.numpy()) for name, (x, y) in draw(data, None, seed)[1].items()}
        pilot, everyone = (
            crowd.train(dict(list(held.items())[:count]), loss, 0.5, penalty=penalty, tolerance=1e-3)
            for count in (PILOT, DEVICES)
        )
        yield [len(everyone.history) / crowd.rounds_needed(0.5, 1e-3, each) for each in (pilot.constant, 1)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mnist")
    parser.add_argument("census")
    parser.add_argument("--only", nargs="+", choices=[*SETTINGS, "rounds"], default=[*SETTINGS, "rounds"])
    given = parser.parse_args()
    mnist, census = load_data(given.mnist), read_census(given.census)
    tasks = [("MNIST", mnist, "accuracy"), ("Census", census, "accuracy"), ("Census", census, "auroc")]
    for setting in (name for name in SETTINGS if name in given.only):
        for name, data, metric in tasks:
            print(f"\n{name}, {metric}, {setting}: means over {len(SEEDS)} seeds")
            rows = [row for seed in SEEDS for row in trial(data, metric, *SETTINGS[setting], seed)]
            print(pd.DataFrame(rows).groupby("point").mean().round(2).to_string(), flush=True)
    if "rounds" in given.only:
        print("\nCensus: real rounds over planned, with the pilot's constant and with 1")
        for loss, penalty in [("ridge", 0.1), ("ridge", 0.01), ("svm", 0.01)]:
            ratios = np.array(list(rounds(census, loss, penalty))).T
            print(
                f"{loss}, penalty {penalty}:", *(f"{each.min():.2f} to {each.max():.2f};" for each in ratios)
            )


if __name__ == "__main__":
    main()
