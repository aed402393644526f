"""The built-in models. A simulated run names one; it never names code to import."""

import math
from collections.abc import Callable, Sequence

from torch import nn

HIDDEN = 64


def perceptron(input_shape: Sequence[int], classes: int) -> nn.Module:
    """One hidden layer of ReLU units: 784-64-10 on MNIST."""
    return nn.Sequential(
        nn.Flatten(), nn.Linear(math.prod(input_shape), HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, classes)
    )


ARCHITECTURES: dict[str, Callable[[Sequence[int], int], nn.Module]] = {"perceptron": perceptron}
