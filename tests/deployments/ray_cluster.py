"""Value on two Ray nodes and locally, and print both."""

import json
import os
import signal
import time
from pathlib import Path

import numpy as np
import ray
from ray.cluster_utils import Cluster

import fedworth
from fedworth.estimators import Game, GameSpec
from fedworth.games import GAMES
from fedworth.simulation import Retrain, Training, federate

HERE = Path.cwd()


class Fragile(Game):
    """Logs who builds it and who scores it, and kills the second worker to score."""

    clients, batch = tuple(range(8)), 16

    def __init__(self, remote=False):
        self.remote = remote

    def spec(self):
        def build(folder, device):
            with (HERE / "builds").open("a") as log:
                print(os.getpid(), ray.get_runtime_context().get_node_id(), file=log)
            return Fragile(remote=True)

        return GameSpec(build)

    def scores(self, coalitions):
        if self.remote:
            time.sleep(0.3)
            if len((HERE / "builds").read_text().splitlines()) > 1 and not (HERE / "killed").exists():
                (HERE / "killed").touch()
                os.kill(os.getpid(), signal.SIGKILL)
        return np.sqrt(coalitions @ np.arange(8.0))[:, None]


cluster = Cluster(
    True, head_node_args={"num_cpus": 1, "include_dashboard": False, "object_store_memory": 2**27}
)
cluster.add_node(num_cpus=1, object_store_memory=2**27)
found = {"killed": [fedworth.shapley(Fragile(), cluster=where).values for where in (None, cluster.address)]}

ray.init(address=cluster.address)
for model in ("perceptron", "cnn"):
    federation = federate("digits", "shards", 4, model, Training(rounds=2, epochs=1, rate=0.1))
    run = federation.record(model)
    found[f"retrain {model}"] = [
        fedworth.shapley(Retrain(federation), cluster=on).values for on in (None, True)
    ]
    for game in GAMES:
        found[f"{game} {model}"] = [fedworth.value(run, game=game, cluster=on).values for on in (None, True)]
try:
    fedworth.shapley(lambda coalitions: [1, 2], 4, cluster=True)
except fedworth.FedworthError as refusal:
    (HERE / "refusal").write_text(str(refusal))
(HERE / "found.json").write_text(json.dumps(found))
ray.shutdown()
cluster.shutdown()
