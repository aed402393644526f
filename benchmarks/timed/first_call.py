"""Run as a program: one valuation, the first in its process, and then a plain loop.

It prints how many times quicker the valuation was than that loop over all 1,024 coalitions.
"""

import sys
from functools import partial

import torch
from common import seconds

import fedworth


@torch.no_grad()
def outputs(model, state, inputs, batch=256):
    model.eval().load_state_dict(state)
    return torch.cat([model(rows) for rows in inputs.split(batch)])


def from_predictions(path, model, test, metric):
    """It is charged for running the solo models and the final one."""
    run = fedworth.Run(path)
    states = [*map(run.solo_model, run.clients), run.latest()]
    *alone, together = (outputs(model, state, test[0]) for state in states)
    sizes = [run.rounds[0].weights[client] for client in run.clients]
    fedworth.value_predictions(alone, together, test[1], sizes, metric=metric)


def from_run(path, model, test, metric, game):
    fedworth.value(path, model, test, metric=metric, game=game, device="cpu")


if __name__ == "__main__":
    task, path, way = sys.argv[1:]
    model, test, metric = torch.load(task, weights_only=False)
    call = from_predictions if way == "predictions" else partial(from_run, game=way)
    ours = seconds(partial(call, path, model, test, metric))
    # The loop gets the better of two batch sizes, and is not charged for building models or for the metric.
    one_model = partial(outputs, model, model.state_dict(), test[0])
    repeats = max(1, min(20, int(1 / seconds(one_model))))
    plain = min(seconds(partial(one_model, batch), repeats) for batch in (256, 2500))
    print(1024 * plain / ours)
