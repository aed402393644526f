"""`value_predictions` against retraining boosted trees, and its time and memory on a large table."""

import argparse
from functools import cache, partial

import numpy as np
import pandas as pd
from common import in_fresh_process, misplaced, seconds
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import accuracy_score, log_loss, roc_auc_score

import fedworth

MEMBERS = 5
SIZES = np.array([0.02, 0.06, 0.12, 0.25, 0.55])
METRICS = {
    "auroc": roc_auc_score,
    "accuracy": lambda labels, chances: accuracy_score(labels, chances > 0.5),
    "log-loss": lambda labels, chances: -log_loss(labels, chances),
}


def splits(inputs, labels, random):
    """Each training row's member, and its label."""
    rows, even = len(labels), random.integers(MEMBERS, size=len(labels))
    yield "Sizes from 2 to 55%", random.choice(MEMBERS, rows, p=SIZES), labels
    yield "0 to 40% wrong labels", even, labels ^ (random.random(rows) < even / 10)
    mixes = [random.choice(MEMBERS, rows, p=random.dirichlet(np.ones(MEMBERS))) for _ in range(2)]
    yield "Label skew", np.choose(labels, mixes), labels
    yield "By age", pd.qcut(inputs.age, MEMBERS, labels=False).to_numpy(), labels
    for column in ("employer", "occupation"):
        codes = inputs[column].cat.codes.to_numpy()
        yield f"By {column}", random.permutation(codes.max() + 1)[codes] % MEMBERS, labels


def predictor(inputs, labels, owners, test):
    @cache
    def predictions(*members):
        rows = np.isin(owners, members)
        if not members or labels[rows].std() == 0:
            return np.full(len(test), labels[rows if members else ...].mean())
        model = HistGradientBoostingClassifier(
            categorical_features="from_dtype", early_stopping=False, max_iter=50
        )
        return model.fit(inputs[rows], labels[rows]).predict_proba(test)[:, 1]

    return predictions


def retrained(predictions, score, nobody, coalitions):
    return [score(predictions(*np.flatnonzero(each))) if each.any() else nobody for each in coalitions]


def closeness(path, seed):
    table, random = pd.read_csv(path), np.random.default_rng(seed)
    table = table.astype(dict.fromkeys(table.select_dtypes(exclude="number"), "category"))
    labels, held = table.pop("rich").to_numpy(), random.random(len(table)) < 0.25
    print("| Split | " + " | ".join(f"{metric} | equal | by size" for metric in METRICS) + " | In range |")
    for name, owners, taught in splits(table[~held], labels[~held], random):
        predictions, sizes = predictor(table[~held], taught, owners, table[held]), np.bincount(owners)
        alone, cells, covered = [predictions(i) for i in range(MEMBERS)], [], 0
        for metric, score in METRICS.items():
            result = fedworth.value_predictions(
                alone, predictions(*range(MEMBERS)), labels[held], sizes, metric=metric
            )
            utility = partial(retrained, predictions, partial(score, labels[held]), result.nobody)
            truth = fedworth.shapley(utility, MEMBERS).values
            cells += [
                100 * misplaced(each, truth.values())
                for each in (result.values.values(), [1] * MEMBERS, sizes)
            ]
            covered += sum(low <= truth[i] <= high for i, (low, high) in result.intervals.items())
        print(
            f"| {name} | "
            + " | ".join(f"{cell:.1f}" for cell in cells)
            + f" | {covered} of {MEMBERS * len(METRICS)} |",
            flush=True,
        )


def large(classes, metric):
    """20 members and 100,000 rows."""
    random, value = np.random.default_rng(0), fedworth.value_predictions
    labels, found = random.integers(classes, size=100_000), []

    def chances(noise):
        odds = np.exp(np.eye(classes)[labels] + noise * random.normal(size=(len(labels), classes)))
        return odds / odds.sum(1, keepdims=True)

    alone, together = [chances(noise) for noise in np.linspace(0.5, 1.5, 20)], chances(0.3)
    time = seconds(lambda: found.append(value(alone, together, labels, list(range(10, 30)), metric=metric)))
    return time, found[0].evaluations


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "csv", nargs="?", help="the Adult census data, with the columns age, employer, occupation and rich"
    )
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if options.csv:
        closeness(options.csv, options.seed)
    else:
        for case in [(2, "accuracy"), (2, "auroc"), (10, "accuracy"), (10, "log-loss")]:
            (time, count), memory = in_fresh_process(large, *case)
            print(
                f"{case[0]} classes, {case[1]}: {count:,} coalitions in {time:.1f} s and {memory:.2f} GB",
                flush=True,
            )
