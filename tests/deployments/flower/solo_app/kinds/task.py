"""A linear classifier. Every message starts a process, so each library is imported only where it is used."""

import numpy as np

INITIAL = [np.zeros(8), np.zeros(1)]


def rows(member, seed=0):
    """Member 1 has the wrong label on every row whose first number is positive, but tests on true ones."""
    inputs = np.random.default_rng([member, seed]).normal(size=(200, 8))
    labels = inputs.sum(1) > 0
    return inputs, (labels ^ ((inputs[:, 0] > 0) & (member == 1) & (seed == 0))).astype(int)


def accuracy(arrays, member):
    inputs, labels = rows(member, seed=1)
    return float(((inputs @ arrays[0] + arrays[1] > 0) == labels).mean())


def train_with_torch(arrays, inputs, labels):
    import torch

    weight, bias = (torch.tensor(array, requires_grad=True) for array in arrays)
    logits = torch.tensor(inputs) @ weight + bias
    torch.nn.functional.binary_cross_entropy_with_logits(logits, torch.tensor(labels).double()).backward()
    return [(tensor - tensor.grad).detach().numpy() for tensor in (weight, bias)]


def train_with_sklearn(arrays, inputs, labels):
    from sklearn.linear_model import LogisticRegression

    model = LogisticRegression(warm_start=True, max_iter=2)
    model.coef_, model.intercept_ = arrays[0][None], arrays[1]
    model.fit(inputs, labels)
    return [model.coef_[0], model.intercept_]


def train_with_numpy(arrays, inputs, labels):
    errors = 1 / (1 + np.exp(-(inputs @ arrays[0] + arrays[1]))) - labels
    return [arrays[0] - errors @ inputs / len(labels), arrays[1] - errors.mean()]
