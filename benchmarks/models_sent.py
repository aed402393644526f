"""How many models a default valuation sends to `evaluate` or the sites, and how far its payouts are off."""

import tempfile
from pathlib import Path

import numpy as np
from common import arguments, misplaced

import fedworth
from fedworth.scoring.setup import ScoringInputs
from fedworth.simulation import Data, Training, federate, load_data
from fedworth.valuation import make_game

SPLITS = ["size-skew", "heavy-noise", "dirichlet-0.5"]
TEST_ROWS = 1000
TRUTH_BUDGET = 8000  # all coalitions of ten members; for twenty, the truth has a margin of its own


def scoring(test, sent):
    """The accuracy of the built-in perceptron. It notes a hash of each model in `sent`."""
    inputs, labels = test[0].flatten(1).numpy(), test[1].numpy()

    def evaluate(models):
        sent.extend(hash(b"".join(part.tobytes() for part in weights.values())) for weights in models)
        return [accuracy(*weights.values()) for weights in models]

    def accuracy(hidden_bias, hidden, output_bias, output):
        return np.mean(
            (((inputs @ hidden.T + hidden_bias).clip(0) @ output.T) + output_bias).argmax(1) == labels
        )

    evaluate.batch_size = 256
    return evaluate


def measure(run, test, truth, seeds):
    counts, repeats, errors, held = [], 0, [], []
    for seed in range(seeds):
        sent = []
        result = fedworth.value(run, evaluate=scoring(test, sent), seed=seed)
        counts.append(len(sent))
        repeats += len(sent) - len(set(sent))
        errors.append(misplaced(result.values.values(), truth.values.values()))
        held += [
            abs(found.value - due.value) <= np.hypot(found.sampling, due.sampling) + 1e-12
            for found, due in zip(result.members, truth.members, strict=True)
        ]
    close = sum(error <= 0.01 for error in errors)
    return (
        f"{np.mean(counts):5,.0f} models, {repeats} twice, {np.mean(errors):.1%} of a pot off "
        f"(within 1% in {close} of {seeds}), {np.mean(held):4.0%} in their intervals"
    )


def table(data, folder, members, seeds):
    training = Training(rounds=6, epochs=2, batch=32, rate=0.1)
    for split in SPLITS:
        federation = federate(data, split, members, training=training, rows=200 * members, device="cpu")
        for solo in (True, False):
            run = federation.record(Path(tempfile.mkdtemp(dir=folder)), solo=solo)
            game = make_game(run, ScoringInputs(evaluate=scoring(data.test, [])))
            truth = fedworth.shapley(game, budget=TRUTH_BUDGET, seed=99)
            name = f"{members} members, {split}, {'with' if solo else 'no'} solo runs"
            print(f"{name:42}{measure(run, data.test, truth, seeds)}", flush=True)


if __name__ == "__main__":
    options = arguments(__doc__, "ten", "twenty")
    mnist = load_data(options.data)
    # Half the resolution makes the many evaluations quick.
    train, test = (
        (images[:, :, ::2, ::2].contiguous(), labels) for images, labels in (mnist.train, mnist.test)
    )
    small = Data(train, tuple(part[:TEST_ROWS] for part in test))
    with tempfile.TemporaryDirectory() as scratch:
        for part, members, seeds in [("ten", 10, 20), ("twenty", 20, 3)]:
            if part in options.only:
                table(small, scratch, members, seeds)
