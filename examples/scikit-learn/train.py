"""scikit-learn's logistic regression on its breast cancer data, from solo runs to payouts.

python train.py [RUN]
"""

import sys
import warnings

import numpy as np
from sklearn.datasets import load_breast_cancer
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import scale

import fedworth

ROUNDS = 10
run = sys.argv[1] if len(sys.argv) > 1 else "run"
warnings.simplefilter("ignore", ConvergenceWarning)  # a round is only a few steps

rng = np.random.default_rng(0)
inputs, labels = load_breast_cancer(return_X_y=True)
order = rng.permutation(len(labels))
inputs, labels = scale(inputs)[order], labels[order]
data = {
    "city": (inputs[:200], labels[:200]),
    "town": (inputs[200:230], labels[200:230]),
    # Four in five of this clinic's labels are guesses.
    "clinic": (inputs[230:300], np.where(rng.random(70) < 0.2, labels[230:300], rng.integers(2, size=70))),
}
sizes = {client: len(own) for client, (_, own) in data.items()}
initial = {"coef": np.zeros((1, inputs.shape[1])), "intercept": np.zeros(1)}


def model_with(weights):
    model = LogisticRegression(warm_start=True, max_iter=2)
    model.classes_, model.coef_, model.intercept_ = np.arange(2), weights["coef"], weights["intercept"]
    return model


def train(weights, client):
    model = model_with(weights).fit(*data[client])
    return {"coef": model.coef_, "intercept": model.intercept_}


def predict(weights, inputs):
    return model_with(weights).predict_proba(inputs)


with fedworth.Recorder(run, initial) as recorder:
    for client in data:
        weights = initial
        for _ in range(ROUNDS):
            weights = train(weights, client)
        recorder.add_solo(client, weights, rounds=ROUNDS)

    weights = initial
    for _ in range(ROUNDS):
        models = {client: train(weights, client) for client in data}
        weights = {k: np.average([models[c][k] for c in data], 0, list(sizes.values())) for k in initial}
        recorder.add_round(models, sizes, weights)

result = fedworth.value(run, predict, (inputs[300:], labels[300:]), metric=roc_auc_score)
print(result.progress)
for client, amount in fedworth.pay(result, "10000.00").amounts.items():
    print(f"{client}: alone {result.alone[client]:.3f}, value {result.values[client]:.3f}, paid {amount}")
