"""What devices were offered before training, beside what they turned out to contribute.

The task is to tell the digits 5 to 9 from 0 to 4. The offer knows only each device's costs. It
cannot know that laptop-1 labels at random, or that tablet-1 holds a third of the rows.
"""

import tempfile
from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import fedworth
from fedworth import crowd
from fedworth.studies.crowd_recording import record

market = crowd.read_market(Path(__file__).with_name("crowd_devices.csv"))
threshold = crowd.optimal_accuracy(devices=len(market)).theta
plan = crowd.plan(market, threshold=threshold, min_devices=6, server=crowd.DataWorth(beta=50))
print(*crowd.describe_plan(plan), sep="\n")

images, digits = load_digits(return_X_y=True)
images = (images - images.mean(0)) / 16
x, x_test, y, y_test = train_test_split(images, (digits > 4).astype(int), test_size=600, random_state=0)
rng = np.random.default_rng(0)
odds = np.array([4.5 if name == "tablet-1" else 1 for name in market.names])
owners = rng.choice(market.names, len(x), p=odds / odds.sum())
y = np.where(owners == "laptop-1", rng.integers(2, size=len(y)), y)
data = {name: (x[owners == name], y[owners == name]) for name in market.names}

with tempfile.TemporaryDirectory() as folder:
    fit = record(Path(folder, "run"), data, "svm", plan.asked, max_rounds=15)
    result = fedworth.value(Path(folder, "run"), torch.nn.Linear(64, 1), (x_test, y_test))
earned = fedworth.pay(result.values, f"{plan.total_cost:.2f}").amounts
offered = dict(zip(market.names, plan.rewards, strict=True))

print(f"\nAfter {len(fit.history)} rounds: gap {fit.history[-1].gap:.3f}, accuracy {result.everyone:.1%}.\n")
print(f"{'Device':10} {'Rows':>5} {'θ':>6} {'Offered':>8} {'Shapley value':>14} {'Paid by value':>14}")
for name, theta in plan.asked.items():
    rows, value = len(data[name][1]), result.values[name]
    print(f"{name:10} {rows:5} {theta:6.3f} {offered[name]:8.2f} {value:14.4f} {earned[name]:14}")
