"""Value on two Ray nodes and locally, and save both."""

import json
import os
import signal
import socket
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import ray
import torch
from ray.cluster_utils import Cluster

import fedworth
from fedworth.cli import main
from fedworth.estimators import Game, GameSpec
from fedworth.games import GAMES
from fedworth.simulation import Retrain, Training, federate
from fedworth.updates import matrix

HERE = Path.cwd()
MODEL = """
import dataclasses
import typing
import torch
from layers import product

if typing.TYPE_CHECKING:
    from torch import Tensor

class Pair(typing.NamedTuple):
    inputs: Tensor
    weights: Tensor

@dataclasses.dataclass
class Output:
    logits: Tensor

class Own(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.w = torch.nn.Parameter(torch.zeros(5))

    def forward(self, inputs: Tensor, *, scale: float = 1.0) -> Tensor:
        return Output(product(*Pair(inputs, scale * self.w))).logits
"""


class Fragile(Game):
    """Logs who builds it, and kills the second worker to score."""

    clients, batch, reads_files = tuple(range(8)), 16, True

    def __init__(self, file=None):
        self.file = file

    def spec(self):
        def build(folder, device):
            with (HERE / "builds").open("a") as log:
                node, copy = ray.get_runtime_context().get_node_id(), (folder / "updates").stat()
                print(os.getpid(), node, copy.st_ino, folder, file=log)
            return Fragile(folder / "updates")

        (HERE / "updates").write_text("private")
        return GameSpec(build, (HERE / "updates",))

    def scores(self, coalitions):
        if self.file:
            time.sleep(0.3)
            assert self.file.read_text() == "private"
            if len((HERE / "builds").read_text().splitlines()) > 1 and not (HERE / "killed").exists():
                (HERE / "killed").touch()
                os.kill(os.getpid(), signal.SIGKILL)
        return np.sqrt(coalitions @ np.arange(8.0))[:, None]


def compare(name, value, *inputs, on=True, **options):
    results = [value(*inputs, cluster=where, **options) for where in (None, on)]
    found[name] = [result.values for result in results]
    return results


def watched_wait(running, wait=ray.wait, **options):
    """The nodes come only once work is waiting for them, as an autoscaler's do."""
    for _ in range(0 if in_flight else 2):
        cluster.add_node(num_cpus=1, **SMALL)
    in_flight.append(len(running))
    return wait(running, **options)


with socket.create_server(("127.0.0.1", 0)) as free:
    port = free.getsockname()[1]
SMALL, found, in_flight = {"object_store_memory": 2**27}, {}, []
head = {"num_cpus": 0, "include_dashboard": False, "ray_client_server_port": port}
# For ray:// the head forks while gRPC runs in other threads, and the child can hang before it starts.
os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"
cluster = Cluster(True, head_node_args=head | SMALL)
ray.wait, wait = watched_wait, ray.wait
compare("killed", fedworth.shapley, Fragile(), on=cluster.address)
ray.wait = wait
(HERE / "in_flight.json").write_text(json.dumps(in_flight))
compare("from a laptop", fedworth.shapley, lambda s: s @ [1.0, 2, 4], 3, on=f"ray://127.0.0.1:{port}")

ray.init(address=cluster.address)
for model, games in [("perceptron", GAMES.keys() - {"blend"}), ("cnn", ["replay"])]:
    federation = federate("digits", "shards", 3, model, Training(rounds=2, epochs=1, rate=0.1))
    run = federation.record(model)
    compare(f"retrain {model}", fedworth.shapley, Retrain(federation))
    for game in games:
        compare(f"{game} {model}", fedworth.value, run, game=game)

federate("digits", "shards", 6, "cnn", Training(rounds=1, epochs=1, rate=0.1)).record("six")
sampled = compare("sampled rows", fedworth.value, "six", estimator="sampled-rows", precision=0.5)
(HERE / "sampled.json").write_text(json.dumps([result.row_sample.rows for result in sampled]))

random = np.random.default_rng(0)
x, truth, sizes = random.normal(size=(200, 5)), random.normal(size=5), {"a": 3, "b": 2, "c": 1}
y, sent = (x @ truth > 0).astype(int), {name: {"w": truth + random.normal(size=5)} for name in sizes}
final = np.average([model["w"] for model in sent.values()], 0, [*sizes.values()])
with fedworth.Recorder("solo", {"w": np.zeros(5)}) as recorder:
    for name in sizes:
        recorder.add_solo(name, {"w": sent[name]["w"] + 0.1}, rounds=1)
    recorder.add_round(sent, sizes, {"w": final})


def at_sites(weights):
    hits = (x @ weights["w"] > 0) == y
    return {"a": (hits[:50].mean(), 50), "b": (hits[50:].mean(), 150)}


for game in ("replay", "blend"):
    compare(f"predict {game}", fedworth.value, "solo", lambda w, rows: rows @ w["w"], (x, y), game=game)
    compare(f"evaluate {game}", fedworth.value, "solo", evaluate=at_sites, game=game)
alone = {name: x @ model["w"] for name, model in sent.items()}
compare("predictions", fedworth.value_predictions, alone, x @ final, y, sizes)


def from_the_command_line(cluster):
    command = "value solo --model own/model.py:Own --test test.npz --out result.json --overwrite"
    with suppress(SystemExit):
        main([*command.split(), *["--cluster", "auto"] * bool(cluster)])
    return fedworth.Result.load(Path("result.json").replace("last.json"))


Path("own").mkdir()
Path("own/model.py").write_text(MODEL)
Path("own/layers.py").write_text("def product(a, b):\n    return a @ b\n")
np.savez("test.npz", x=x, y=y)
compare("a class in a file", from_the_command_line)

torch.manual_seed(0)
backbone = torch.nn.Sequential(torch.nn.Linear(5, 64), torch.nn.Tanh(), torch.nn.Linear(64, 2))
backbone[0].requires_grad_(False)
head = {key: backbone.state_dict()[key] for key in ("2.weight", "2.bias")}
heads = {name: {key: tensor + torch.randn_like(tensor) for key, tensor in head.items()} for name in sizes}
with fedworth.Recorder("head", head) as recorder:
    mean = {key: sum(each[key] for each in heads.values()) / len(heads) for key in head}
    recorder.add_round(heads, dict.fromkeys(sizes, 1), mean)
compare("a frozen backbone", fedworth.value, "head", backbone, (x, y), metric="log-loss")

try:
    fedworth.shapley(lambda coalitions: [1, 2], 4, cluster=True)
except fedworth.FedworthError as refusal:
    (HERE / "refusal").write_text(str(refusal))
ray.shutdown()


def stream():
    matrix.IN_MEMORY_BYTES = 0


stream()
ray.init(address=cluster.address, runtime_env={"worker_process_setup_hook": stream})
assert ray.get(ray.remote(lambda: matrix.IN_MEMORY_BYTES).remote()) == 0
compare("a streamed run", fedworth.value, "cnn")
(HERE / "found.json").write_text(json.dumps(found))
ray.shutdown()
cluster.shutdown()
