"""scikit-learn's digits, split among three members, and the model that they train."""

import torch
from sklearn.datasets import load_digits
from torch import nn

ROWS = [slice(0, 600), slice(600, 900), slice(900, 1200)]


class Perceptron(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(64, 32), nn.Tanh(), nn.Linear(32, 10))

    def forward(self, inputs):
        return self.layers(inputs)


def _digits(rows):
    digits = load_digits()
    order = torch.randperm(len(digits.target), generator=torch.Generator().manual_seed(0))[rows]
    return torch.tensor(digits.data / 16, dtype=torch.float32)[order], torch.tensor(digits.target)[order]


def test_set():
    return _digits(slice(1200, None))


def train(model, member):
    """Train in place on one member's rows, and return how many they are."""
    inputs, labels = _digits(ROWS[member])
    generator = torch.Generator().manual_seed(member)
    if member == 2:  # half of this member's labels are guesses
        labels[::2] = torch.randint(10, labels[::2].shape, generator=generator)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
    for _ in range(5):
        for rows in torch.randperm(len(labels), generator=generator).split(32):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs[rows]), labels[rows]).backward()
            optimizer.step()
    return len(labels)
