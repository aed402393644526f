"""The models that the benchmarks train."""

import itertools

from torch import nn


def layers(*widths):
    parts = [part for size in itertools.pairwise(widths) for part in (nn.Linear(*size), nn.ReLU())]
    return nn.Sequential(nn.Flatten(), *parts[:-1])


def plain_cnn():
    """For 14×14 images."""
    blocks = [(nn.Conv2d(*size, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)) for size in [(1, 8), (8, 16)]]
    return nn.Sequential(*itertools.chain(*blocks), nn.Flatten(), nn.Linear(144, 10))


def resnet18():
    """He et al. (2016), for one channel and ten classes."""
    widths = itertools.pairwise([64, 64, 64, 128, 128, 256, 256, 512, 512])
    return nn.Sequential(
        _convolution(1, 64, 7, 2),
        nn.ReLU(),
        nn.MaxPool2d(3, 2, 1),
        *itertools.starmap(_Residual, widths),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(512, 10),
    )


def _convolution(inputs, outputs, size, stride):
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)
    )


class _Residual(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs
        self.path = nn.Sequential(
            _convolution(inputs, outputs, 3, stride), nn.ReLU(), _convolution(outputs, outputs, 3, 1)
        )
        self.skip = _convolution(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, images):
        return (self.path(images) + self.skip(images)).relu()
