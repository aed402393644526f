"""A scorer of outputs that the test fixes."""

import torch
from torch import nn

from fedworth.results.options import ModelOptions
from fedworth.scoring.setup import ScoringInputs, ScoringSetup
from fedworth.updates import ModelBatch


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, outputs):
        return self.scale * outputs


def fixed_outputs(metric, outputs, labels=None, **options):
    """Both of the scorer's `ends` give `outputs`. Without `labels`, that is a whole test set."""
    initial, test = {"scale": torch.ones(())}, outputs if labels is None else (outputs, labels)
    inputs = ScoringInputs(Scaled(), test, metric=metric, options=ModelOptions.of(**options))
    setup = ScoringSetup(inputs, initial, ["scale"])
    return setup.scorer(ModelBatch.of(initial, {"scale": torch.ones(2)}, setup.roles))


def score(metric, outputs, labels=None, **options):
    scorer = fixed_outputs(metric, outputs, labels, **options)
    return float(scorer.ends[1, 0]) * (1 if scorer.spec.higher_is_better else -1)
