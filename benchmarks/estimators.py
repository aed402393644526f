"""The surrogate's error beside shapiq's approximators, and how often the intervals hold. Needs shapiq."""

import tempfile
import warnings
from pathlib import Path

import numpy as np
import shapiq
from common import arguments

import fedworth
from fedworth.scoring.setup import ScoringInputs
from fedworth.simulation import Data, Training, federate, load_data
from fedworth.valuation import make_game

QUICK_PEERS = ["SVARM", "KernelSHAP", "UnbiasedKernelSHAP", "LeverageSHAP", "OddSHAP"]
PEERS = [
    *QUICK_PEERS,
    "PermutationSamplingSV",
    "StratifiedSamplingSV",
    "OwenSamplingSV",
    "kADDSHAP",
    "PolySHAP",
]
SPLITS = ["dirichlet-0.5", "shards", "heavy-noise"]
BUDGETS = {8: [64, 128], 12: [150, 500], 16: [250, 1000], 50: [500, 2000], 100: [1000, 3000]}
SEEDS = range(4)


def recorded(data, split, n, folder):
    federation = federate(
        data, split, n, training=Training(rounds=6, epochs=2, batch=32, rate=0.1), rows=200 * n, seed=n
    )
    return federation, federation.record(Path(tempfile.mkdtemp(dir=folder)), solo=False)


def values(result):
    return np.array(list(result.values.values()))


def peer(name, game, n, budget, seed):
    """Its values, and how many distinct coalitions it scored."""
    seen = set()

    def utility(coalitions):
        coalitions = np.atleast_2d(coalitions).astype(bool)
        seen.update(row.tobytes() for row in coalitions)
        return game(coalitions)

    found = getattr(shapiq.approximator, name)(n=n, random_state=seed).approximate(budget, utility)
    return np.array([found[(i,)] for i in range(n)]), len(seen)


def tabulated(game, n):
    """The same game from a table, which is quicker for the peers that ask for one coalition at a time."""
    table = np.zeros(2**n)
    for name, utility in fedworth.shapley(game, estimator="exact").utilities.items():
        table[int(name, 16)] = utility
    return lambda coalitions: table[coalitions @ (1 << np.arange(n))]


def error(data, folder):
    print("The best peer's mean absolute error over the surrogate's, at equal evaluations")
    for n, budgets in BUDGETS.items():
        ratios, winners = {budget: [] for budget in budgets}, set()
        for split in SPLITS:
            federation, run = recorded(data, split, n, folder)
            game = make_game(run, ScoringInputs(federation.model, federation.test, device="cpu"))
            utility = tabulated(game, n) if n <= 16 else game
            # Past exact values, the truth is a peer's own unbiased estimate from a far larger sample.
            truth = (
                values(fedworth.shapley(utility, n, "exact"))
                if n <= 16
                else peer("SVARM", game, n, 60_000, 99)[0]
            )
            for budget in budgets:
                found = {}
                for name in PEERS if n <= 16 else QUICK_PEERS:
                    runs = [peer(name, utility, n, budget, seed) for seed in SEEDS]
                    found[name] = (
                        np.mean([np.abs(estimate - truth) for estimate, _ in runs]),
                        max(used for _, used in runs),
                    )
                best = min(found, key=found.get)
                used = min(budget, found[best][1])
                ours = np.mean(
                    [
                        np.abs(values(fedworth.shapley(utility, n, "surrogate", used, seed)) - truth)
                        for seed in SEEDS
                    ]
                )
                ratios[budget].append(found[best][0] / ours)
                winners.add(best)
        cells = [
            f"budget {budget}: {np.mean(found):.1f}x (least {min(found):.1f}x)"
            for budget, found in ratios.items()
        ]
        print(f"  {n:3} clients  {'  '.join(cells)}  best peer: {', '.join(sorted(winners))}", flush=True)


def coverage(data, folder):
    print("95% intervals that hold the exact value, over seeds and test sets of 500 resampled rows")
    rng = np.random.default_rng(0)
    for n, estimator, budget in [(6, "exact", None), (12, "surrogate", 150), (12, "surrogate", None)]:
        held = {"values": [], "shares": []}
        for split in SPLITS:
            _, run = recorded(data, split, n, folder)
            truth = fedworth.value(run, estimator="exact")
            for seed in range(40):
                rows = rng.integers(len(data.test[1]), size=500)
                test = data.test[0][rows], data.test[1][rows]
                result = fedworth.value(run, test=test, estimator=estimator, budget=budget, seed=seed)
                for exact, found in zip(truth.members, result.members, strict=True):
                    for kind, due, own in [("values", exact, found), ("shares", exact.share, found.share)]:
                        # The method's margin is left out: both sides play the same game.
                        held[kind].append(abs(own.value - due.value) <= np.hypot(own.sampling, own.test_set))
        cells = "  ".join(f"{kind} {np.mean(found):.1%}" for kind, found in held.items())
        print(f"  {n:3} clients, {estimator}, budget {budget}: {cells}", flush=True)


if __name__ == "__main__":
    options = arguments(__doc__, "error", "coverage")
    warnings.simplefilter("ignore")
    mnist = load_data(options.data)
    # Half the resolution makes the many evaluations quick.
    small = Data(
        *((images[:, :, ::2, ::2].contiguous(), labels) for images, labels in (mnist.train, mnist.test))
    )
    with tempfile.TemporaryDirectory() as scratch:
        if "error" in options.only:
            error(Data(small.train, tuple(part[:1000] for part in small.test)), scratch)
        if "coverage" in options.only:
            coverage(small, scratch)
