"""The same training with and without the recorder, in which a node misses round 2. Then the older API."""

import time
from pathlib import Path

import torch
from digits_app import task
from flwr.app import ArrayRecord
from flwr.common import ndarrays_to_parameters
from flwr.server import LegacyContext, ServerConfig
from flwr.server import strategy as legacy
from flwr.server.workflow import DefaultWorkflow
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

from fedworth.integrations.flower import record

app = ServerApp()


class InOrder(FedAvg):
    """Replies come in any order, which would change the last bits of their sum."""

    def aggregate_train(self, server_round, replies):
        replies = sorted(replies, key=lambda reply: reply.content["metrics"]["member"])
        return super().aggregate_train(server_round, replies)


@app.main()
def main(grid, context):
    folder, initial = Path(context.run_config["run"]), task.make_model().state_dict()

    def between_rounds(done, _):
        """Ask the driver to stop or start the third node, and wait until it has."""
        nodes = 2 if done == 1 else 3
        (folder / "nodes").write_text(str(nodes))
        while len(list(grid.get_node_ids())) != nodes:
            time.sleep(0.5)

    for name in ("with", "without"):
        strategy = InOrder(fraction_evaluate=0)
        if name == "with":
            strategy = record(strategy, folder / "run")
        result = strategy.start(grid, ArrayRecord(initial), num_rounds=3, evaluate_fn=between_rounds)
        torch.save(result.arrays.to_torch_state_dict(), folder / f"{name}.pt")

    parameters = ndarrays_to_parameters([tensor.numpy() for tensor in initial.values()])
    strategy = legacy.FedYogi(initial_parameters=parameters, fraction_evaluate=0)
    strategy = record(strategy, folder / "legacy", keys=initial)
    DefaultWorkflow()(grid, LegacyContext(context, ServerConfig(num_rounds=2), strategy))
