"""The models that the benchmarks train."""

import itertools

import torch
from torch import nn


def layers(*widths):
    parts = [part for size in itertools.pairwise(widths) for part in (nn.Linear(*size), nn.ReLU())]
    return nn.Sequential(nn.Flatten(), *parts[:-1])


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


class Adapted(nn.Module):
    """A perceptron for 14×14 images, trained here and frozen, with a low-rank adapter and a new head."""

    def __init__(self, images, labels):
        super().__init__()
        base = layers(196, 64, 10)
        optimizer = torch.optim.Adam(base.parameters(), 0.01)
        for _ in range(50):
            optimizer.zero_grad()
            nn.functional.cross_entropy(base(images), labels).backward()
            optimizer.step()
        self.base, self.head = base[1].requires_grad_(False), nn.Linear(64, 10)
        self.down, self.up = nn.Linear(196, 4, bias=False), nn.Linear(4, 64, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, images):
        pixels = images.flatten(1)
        return self.head(nn.functional.gelu(self.base(pixels) + self.up(self.down(pixels))))


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.top, self.bottom, self.up = (
            nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1), nn.GroupNorm(2, outputs), nn.ReLU())
            for inputs, outputs, stride in [(1, 6, 1), (6, 12, 2), (18, 6, 1)]
        )
        self.head = nn.Conv2d(6, 1, 1)

    def forward(self, images):
        top = self.top(images)
        below = nn.functional.interpolate(self.bottom(top), scale_factor=2)
        return self.head(self.up(torch.cat([top, below], 1)))


class Letters(nn.Module):
    """A causal transformer of one layer over ASCII."""

    def __init__(self, length, width=32):
        super().__init__()
        self.letters, self.places = nn.Embedding(128, width), nn.Parameter(0.3 * torch.randn(length, width))
        self.layer = nn.TransformerEncoderLayer(width, 2, 2 * width, dropout=0, batch_first=True)
        self.head = nn.Linear(width, 128)

    def forward(self, letters):
        earlier = nn.Transformer.generate_square_subsequent_mask(letters.shape[1], letters.device)
        return self.head(self.layer(self.letters(letters) + self.places, earlier, is_causal=True))


def group_norm_cnn(side=28):
    blocks = (
        [nn.Conv2d(inputs, outputs, 3, padding=1), nn.GroupNorm(4, outputs), nn.ReLU(), nn.MaxPool2d(2)]
        for inputs, outputs in [(1, 8), (8, 16)]
    )
    return nn.Sequential(*itertools.chain(*blocks), nn.Flatten(), nn.Linear(16 * (side // 4) ** 2, 10))


def _block(inputs, outputs):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.GroupNorm(4, outputs), nn.ReLU())


class TunedCnn(nn.Module):
    """Only the parts named in `trained` are not frozen."""

    def __init__(self, trained):
        super().__init__()
        self.backbone = nn.Sequential(_block(1, 16), nn.MaxPool2d(2), _block(16, 32), nn.MaxPool2d(2))
        self.top = _block(32, 32)
        self.head = nn.Sequential(nn.Flatten(), nn.LayerNorm(32 * 3 * 3), nn.Linear(32 * 3 * 3, 10))
        _train_only(self, trained)

    def forward(self, images):
        features = nn.functional.avg_pool2d(self.backbone(images.view(-1, 1, 28, 28)), 2)
        return self.head(features + self.top(features))


class TunedTransformer(nn.Module):
    """Four layers over sixteen patches, frozen likewise."""

    def __init__(self, trained, width=32):
        super().__init__()
        self.patches, self.places = nn.Conv2d(1, width, 7, 7), nn.Parameter(0.3 * torch.randn(16, width))
        self.layers = nn.Sequential(
            *(nn.TransformerEncoderLayer(width, 2, 2 * width, dropout=0, batch_first=True) for _ in range(4))
        )
        self.head = nn.Linear(16 * width, 10)
        _train_only(self, trained)

    def forward(self, images):
        tokens = self.patches(images.view(-1, 1, 28, 28)).flatten(2).mT + self.places
        return self.head(self.layers(tokens).flatten(1))


def _train_only(model, names):
    model.requires_grad_(False)
    for name in names:
        model.get_submodule(name).requires_grad_()
