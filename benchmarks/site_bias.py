"""How often the sign for a site that favours its owner fires, for honest sites and for one that cheats."""

import argparse
import tempfile
from collections import Counter
from functools import partial

import numpy as np
import pandas as pd
from scipy.special import softmax
from sklearn.datasets import load_digits

import fedworth

ROUNDS, SITES = 6, 5
MARKDOWNS = (0, 0.5, 1)  # of the gain, for each model that the cheat is not in


def splits(heart, random):
    """Inputs, labels and each row's site."""
    inputs, labels = load_digits(return_X_y=True)
    inputs, even = inputs / 16, random.integers(SITES, size=len(labels))
    yield "Digits, i.i.d.", inputs, labels, even
    yield (
        "Digits, unequal sizes",
        inputs,
        labels,
        random.choice(SITES, len(labels), p=[0.05, 0.1, 0.15, 0.3, 0.4]),
    )
    for alpha in (1, 0.3):
        mixes = [random.choice(SITES, len(labels), p=random.dirichlet([alpha] * SITES)) for _ in range(10)]
        yield f"Digits, Dirichlet {alpha}", inputs, labels, np.choose(labels, mixes)
    yield "Digits, two classes each", inputs, labels, random.permutation(10)[labels] // 2
    yield "Digits, one site's images inverted", np.where(even[:, None] == 0, 1 - inputs, inputs), labels, even
    if heart:
        table = pd.read_csv(heart)
        sites, labels = pd.factorize(table.pop("site"))[0], table.pop("disease").to_numpy()
        yield "Four hospitals", ((table - table.mean()) / table.std()).to_numpy(), labels, sites


def record(folder, data, classes, cheat):
    """Softmax regression with solo runs. The cheat sets a spare weight, by which it knows its models."""

    def trained(model, site, rounds=1):
        (inputs, labels), weights = data[site], model["w"].copy()
        for _ in range(10 * rounds):
            weights -= 0.5 * inputs.T @ (softmax(inputs @ weights, 1) - np.eye(classes)[labels]) / len(labels)
        return {"w": weights, "mark": model["mark"] + 1e-3 * rounds * (site == cheat)}

    model = {"w": np.zeros((data[0][0].shape[1], classes)), "mark": np.zeros(1)}
    sizes = {site: len(labels) for site, (_, labels) in enumerate(data)}
    with fedworth.Recorder(folder, model) as recorder:
        for site in sizes:
            recorder.add_solo(site, trained(model, site, ROUNDS), rounds=ROUNDS)
        for _ in range(ROUNDS):
            sent = {site: trained(model, site) for site in sizes}
            model = {
                key: np.average([m[key] for m in sent.values()], 0, list(sizes.values())) for key in model
            }
            recorder.add_round(sent, sizes, model)
    return model["mark"][0]


def evaluate(tests, cheat, markdown, mark, weights):
    is_rival = weights["w"].any() and weights["mark"][0] < mark / 2
    return {
        site: (np.mean((x @ weights["w"]).argmax(1) == y) - markdown * (is_rival and site == cheat), len(y))
        for site, (x, y) in enumerate(tests)
    }


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("heart", nargs="?", help="the UCI heart disease data, with the columns disease and site")
parser.add_argument("--seeds", type=int, default=10)
parser.add_argument("--first-seed", type=int, default=0)
options, counts = parser.parse_args(), {}
for seed in range(options.first_seed, options.first_seed + options.seeds):
    random = np.random.default_rng(seed)
    for name, inputs, labels, sites in splits(options.heart, random):
        inputs, held = np.c_[inputs, np.ones(len(inputs))], random.random(len(labels)) < 0.3
        data, tests = (
            [(inputs[rows & (sites == s)], labels[rows & (sites == s)]) for s in range(sites.max() + 1)]
            for rows in (~held, held)
        )
        count, cheat, gain = counts.setdefault(name, Counter()), seed % len(data), 0
        count["sites"] += len(data)
        with tempfile.TemporaryDirectory() as folder:
            mark = record(folder, data, labels.max() + 1, cheat)
            for markdown in MARKDOWNS:
                result = fedworth.value(
                    folder, evaluate=partial(evaluate, tests, cheat, markdown * gain, mark)
                )
                flagged = {sign.client for sign in result.signs if sign.kind == "site-bias"}
                if not markdown:
                    gain, honest = result.everyone - result.nobody, result.values[cheat]
                count[markdown] += cheat in flagged if markdown else len(flagged)
                count[markdown, "won"] += (result.values[cheat] - honest) / gain / options.seeds
print(
    "| Split | Honest sites flagged | " + " | ".join(f"Marks down by {m:.0%}" for m in MARKDOWNS[1:]) + " |"
)
for name, count in counts.items():
    caught = " | ".join(f"{count[m]} of {options.seeds} ({count[m, 'won']:.0%})" for m in MARKDOWNS[1:])
    print(f"| {name} | {count[0]} of {count['sites']} | {caught} |")
