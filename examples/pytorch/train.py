"""FedAvg on scikit-learn's digits in a plain PyTorch loop, then payouts.

python train.py [RUN]
"""

import copy
import sys

import torch
from sklearn.datasets import load_digits
from torch import nn

import fedworth

run = sys.argv[1] if len(sys.argv) > 1 else "run"
torch.manual_seed(0)

digits = load_digits()
order = torch.randperm(len(digits.target))
inputs, labels = (
    torch.tensor(digits.data / 16, dtype=torch.float32)[order],
    torch.tensor(digits.target)[order],
)
test = inputs[1200:], labels[1200:]
data = {
    "alice": (inputs[:600], labels[:600]),
    "bob": (inputs[600:900], labels[600:900]),
    # Half of Carol's labels are guesses.
    "carol": (
        inputs[900:1200],
        torch.where(torch.rand(300) < 0.5, labels[900:1200], torch.randint(10, (300,))),
    ),
}
weights = {client: len(client_labels) for client, (_, client_labels) in data.items()}
model = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))


def train(model, inputs, labels):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
    for _ in range(3):
        for rows in torch.randperm(len(labels)).split(32):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs[rows]), labels[rows]).backward()
            optimizer.step()
    return model.state_dict()


with fedworth.Recorder(run, initial=model.state_dict()) as recorder:
    # Each client first trains alone, from the same model and for as many rounds.
    for client in data:
        alone = copy.deepcopy(model)
        for _ in range(8):
            train(alone, *data[client])
        recorder.add_solo(client, alone.state_dict(), rounds=8)

    for _ in range(8):
        models = {client: train(copy.deepcopy(model), *data[client]) for client in data}
        aggregate = {
            key: sum(models[client][key] * weights[client] for client in data) / sum(weights.values())
            for key in model.state_dict()
        }
        model.load_state_dict(aggregate)
        recorder.add_round(models, weights, aggregate)

result = fedworth.value(run, model, test)
for client, amount in fedworth.pay(result, "10000.00").amounts.items():
    print(f"{client}: alone {result.alone[client]:.3f}, value {result.values[client]:.3f}, paid {amount}")
