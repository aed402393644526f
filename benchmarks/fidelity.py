"""Replay against retraining beyond `fedworth reproduce`: other server rules, small steps and a CNN."""

import pandas as pd
from common import arguments

from fedworth.simulation import Data, Training, federate, load_data
from fedworth.studies.referee import compare

SPLITS = ["dirichlet-0.5", "shards", "heavy-noise", "unique-classes"]
SERVERS = ["fedavg", "fedavgm,momentum=0.6", "fedadam,rate=0.01", "fedyogi,rate=0.01", "fedadagrad,rate=0.02"]
CASES = {
    "servers": {
        server: ("perceptron", 6000, Training(rounds=12, epochs=1, rate=0.05, server=server))
        for server in SERVERS
    },
    "small-steps": {"80 small rounds": ("perceptron", 6000, Training(rounds=80, epochs=1, rate=0.01))},
    "cnn": {
        "cnn with momentum": ("cnn", 1500, Training(rounds=6, epochs=1, batch=32, rate=0.02, momentum=0.9))
    },
}

if __name__ == "__main__":
    chosen = arguments(__doc__, *CASES)
    mnist = load_data(chosen.data)
    # Half the resolution makes retraining every coalition affordable.
    data = Data(
        *((images[:, :, ::2, ::2].contiguous(), labels) for images, labels in (mnist.train, mnist.test))
    )
    data = Data(data.train, tuple(part[:2000] for part in data.test))
    print(f"Part of a pot misallocated, 5 clients, mean over {', '.join(SPLITS)}")
    for name, (model, rows, training) in (case for part in chosen.only for case in CASES[part].items()):
        tables = [
            compare(federate(data, split, 5, model, training, rows=rows, seed=seed, device=chosen.device))
            for seed, split in enumerate(SPLITS)
        ]
        means = pd.concat(tables).groupby("method", sort=False)["misallocated"].mean()
        print(f"  {name:22}", *(f"{method} {error:.1%} " for method, error in means.items()), flush=True)
