"""One round of each kind. Only the first is scored at the sites, since every message takes seconds."""

from pathlib import Path

from flwr.app import ArrayRecord, ConfigRecord
from flwr.common import ndarrays_to_parameters
from flwr.server import LegacyContext, ServerConfig
from flwr.server import strategy as legacy
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import DifferentialPrivacyServerSideFixedClipping, FedAvg

from fedworth.integrations.flower import record, value_at_sites
from kinds import task

app = ServerApp()


@app.main()
def main(grid, context):
    folder, terms = Path(context.run_config["folder"]), {"solo": True, "keys": ["weight", "bias"]}

    def start(strategy, library):
        strategy.start(grid, ArrayRecord(task.INITIAL), 1, train_config=ConfigRecord({"library": library}))

    start(record(FedAvg(fraction_evaluate=0), folder / "torch", **terms), "torch")
    value_at_sites(folder / "torch", grid, metric="accuracy", share_models=True).save(folder / "sites.json")

    private = DifferentialPrivacyServerSideFixedClipping(FedAvg(fraction_evaluate=0), 0.01, 1, 2)
    start(record(private, folder / "private", reveal_solo_models=True, **terms), "sklearn")

    strategy = legacy.FedAvg(initial_parameters=ndarrays_to_parameters(task.INITIAL), fraction_evaluate=0)
    strategy = record(strategy, folder / "secure", reveal_solo_models=True, **terms)
    workflow = DefaultWorkflow(SecAggPlusWorkflow(num_shares=1.0, reconstruction_threshold=1.0))
    workflow(grid, LegacyContext(context, ServerConfig(num_rounds=1), strategy))
