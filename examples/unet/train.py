"""A U-Net that outlines digits in noise, from solo runs to payouts by Dice.

python train.py [RUN]
"""

import copy
import sys

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional

import fedworth

ROUNDS = 6
run = sys.argv[1] if len(sys.argv) > 1 else "run"
torch.manual_seed(0)

strokes = functional.interpolate(
    torch.tensor(load_digits().images / 16).float()[:, None], 16, mode="bilinear"
)
images, masks = strokes + 0.4 * torch.randn_like(strokes), (strokes > 0.5).float()
data = {
    "large": (images[:400], masks[:400]),
    "small": (images[400:500], masks[400:500]),
    # This site draws its outlines a pixel too wide.
    "sloppy": (images[500:700], functional.max_pool2d(masks[500:700], 3, 1, 1)),
}
sizes = {client: len(own) for client, (_, own) in data.items()}


def block(inputs, outputs, stride=1):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1), nn.GroupNorm(2, outputs), nn.ReLU())


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.top, self.bottom, self.up, self.head = (
            block(1, 8),
            block(8, 16, 2),
            block(24, 8),
            nn.Conv2d(8, 1, 1),
        )

    def forward(self, images):
        top = self.top(images)
        return self.head(
            self.up(torch.cat([top, functional.interpolate(self.bottom(top), scale_factor=2)], 1))
        )


model = UNet()
initial = copy.deepcopy(model.state_dict())


def train(state, client):
    model.load_state_dict(state)
    optimizer, (inputs, targets) = torch.optim.Adam(model.parameters(), 0.01), data[client]
    for rows in torch.randperm(len(inputs)).split(16):
        optimizer.zero_grad()
        functional.binary_cross_entropy_with_logits(model(inputs[rows]), targets[rows]).backward()
        optimizer.step()
    return copy.deepcopy(model.state_dict())


with fedworth.Recorder(run, initial) as recorder:
    for client in data:
        state = initial
        for _ in range(ROUNDS):
            state = train(state, client)
        recorder.add_solo(client, state, rounds=ROUNDS)

    state = initial
    for _ in range(ROUNDS):
        models = {client: train(state, client) for client in data}
        state = {key: sum(models[c][key] * sizes[c] for c in data) / sum(sizes.values()) for key in state}
        recorder.add_round(models, sizes, state)

result = fedworth.value(run, model, (images[1400:], masks[1400:]), metric="dice")
print(result.progress)
for client, amount in fedworth.pay(result, "10000.00").amounts.items():
    print(f"{client}: alone {result.alone[client]:.3f}, value {result.values[client]:.3f}, paid {amount}")
