"""The built-in models. A simulated run names one; it never names code to import."""

import math
from collections.abc import Callable, Sequence

from torch import nn

from fedworth.errors import FedworthError

HIDDEN = 64


def perceptron(input_shape: Sequence[int], classes: int) -> nn.Module:
    """One hidden layer of ReLU units: 784-64-10 on MNIST."""
    return nn.Sequential(
        nn.Flatten(), nn.Linear(math.prod(input_shape), HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, classes)
    )


def cnn(input_shape: Sequence[int], classes: int) -> nn.Module:
    """Two 3×3 convolutions with BatchNorm, for images [channels, height, width]."""
    if len(input_shape) != 3 or min(input_shape[1:]) < 4:
        raise FedworthError(
            f"The cnn needs images [channels, height, width] of at least 4×4, not {list(input_shape)}."
        )
    channels, height, width = input_shape

    def block(inputs: int, outputs: int) -> list[nn.Module]:
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        return [convolution, nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)]

    head = nn.Linear(16 * (height // 4) * (width // 4), classes)
    return nn.Sequential(*block(channels, 8), *block(8, 16), nn.Flatten(), head)


ARCHITECTURES: dict[str, Callable[[Sequence[int], int], nn.Module]] = {"perceptron": perceptron, "cnn": cnn}
