"""Replay against retraining beyond `fedworth reproduce`: other server rules, optimisers and class counts."""

from functools import partial

import pandas as pd
from common import arguments
from models import layers

from fedworth.simulation import Data, Training, federate, load_data
from fedworth.studies.referee import compare

SPLITS = ["dirichlet-0.5", "shards", "heavy-noise", "unique-classes"]
SEEDS = 2
SERVERS = ["fedavg", "fedavgm,momentum=0.6", "fedadam,rate=0.01", "fedyogi,rate=0.01", "fedadagrad,rate=0.02"]
usual = partial(Training, rounds=12, epochs=1, rate=0.05)
CASES = {
    "servers": {server: {"training": usual(server=server)} for server in SERVERS},
    "training": {
        "80 small rounds": {"training": usual(rounds=80, rate=0.01)},
        "Adam on the clients": {"training": usual(rate=0.004, optimizer="adam")},
    },
    "models": {"linear": {"model": partial(layers, 196, 10)}},
    "classes": {f"{count} classes": {"classes": count} for count in (4, 2)},
}


def errors(mnist, device, classes=10, **settings):
    # Half the resolution makes retraining every coalition affordable.
    train, test = (
        (images[labels < classes, :, ::2, ::2].contiguous(), labels[labels < classes])
        for images, labels in (mnist.train, mnist.test)
    )
    data, settings = (
        Data(train, tuple(part[:2000] for part in test)),
        {"rows": 6000, "training": usual()} | settings,
    )
    tables = [
        compare(federate(data, split, 5, seed=seed, device=device, **settings))
        for seed, split in enumerate(SPLITS * SEEDS)
    ]
    return pd.concat(tables).groupby("method", sort=False)["misallocated"].mean()


if __name__ == "__main__":
    chosen = arguments(__doc__, *CASES)
    mnist = load_data(chosen.data)
    print(f"Part of a pot misallocated, 5 clients, mean over {SEEDS} seeds of {', '.join(SPLITS)}")
    for name, case in (case for part in chosen.only for case in CASES[part].items()):
        means = errors(mnist, chosen.device, **case)
        print(f"  {name:22}", *(f"{method} {error:.1%} " for method, error in means.items()), flush=True)
