"""Ten-client federations of deep models, each with 10,000 test rows."""

from pydoc_data.topics import topics

import numpy as np
import torch
from models import Letters, UNet, group_norm_cnn
from torch.nn import functional

from fedworth.simulation import Federation, Training, federate

CLIENTS, TEST_ROWS = 10, 10_000
_SIZES = [60 * (2 + client) for client in range(CLIENTS)]


def of_images(model, images, device, rounds=5, rate=0.05, rows=4000):
    training = Training(rounds=rounds, epochs=1, rate=rate)
    return federate(images, "dirichlet-0.5", CLIENTS, model, training, rows=rows, device=device), "accuracy"


def cnn(images, device):
    return of_images(group_norm_cnn, images, device)


def unet(images, device):
    """The outlines of noisy digits. The first client's are a pixel off."""
    torch.manual_seed(0)
    strokes = functional.avg_pool2d(images.train[0][: sum(_SIZES) + TEST_ROWS], 2)
    clients, test = _dealt(strokes + 0.4 * torch.randn_like(strokes), (strokes > 0.4).float())
    clients[0] = clients[0][0], clients[0][1].roll(1, -1)
    training = Training(rounds=4, epochs=1, batch=32, rate=0.01, optimizer="adam")
    loss = functional.binary_cross_entropy_with_logits
    return Federation(UNet(), clients, test, training, loss=loss, device=device), "dice"


def transformer(images, device):
    """The next letter of Python's documentation."""
    torch.manual_seed(0)
    codes = np.frombuffer(" ".join(" ".join(topics.values()).split()).encode("ascii", "ignore"), np.uint8)
    lines = torch.tensor(codes[: len(codes) // 25 * 25].reshape(-1, 25)).long()
    order = torch.randperm(len(lines))[: sum(_SIZES) + TEST_ROWS]
    lines = lines[torch.cat([order[: sum(_SIZES)].sort().values, order[sum(_SIZES) :]])]
    clients, test = _dealt(lines[:, :-1], lines[:, 1:])
    training = Training(rounds=4, epochs=1, batch=32, rate=0.01, optimizer="adam")
    return Federation(Letters(24), clients, test, training, loss=_token_loss, device=device), "log-loss"


def _token_loss(outputs, labels):
    return functional.cross_entropy(outputs.mT, labels)


def _dealt(inputs, labels):
    *clients, test = zip(inputs.split([*_SIZES, TEST_ROWS]), labels.split([*_SIZES, TEST_ROWS]), strict=True)
    return dict(enumerate(clients)), test
