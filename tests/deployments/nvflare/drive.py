"""Run one job in the simulator, in the working folder."""

import shutil
import sys
from pathlib import Path

import task
from nvflare.apis.dxo import DataKind
from nvflare.app_common.aggregators import InTimeAccumulateWeightedAggregator
from nvflare.app_opt.pt.recipes import FedAvgRecipe, FedOptRecipe, ScaffoldRecipe
from nvflare.app_opt.sklearn import SklearnFedAvgRecipe
from nvflare.client.config import ExchangeFormat, TransferType
from nvflare.recipe import SimEnv, set_per_site_config

from fedworth.integrations.nvflare import record, value_at_sites

kind = sys.argv[1]
job = {"name": "job", "model": task.Perceptron(), "min_clients": 3, "num_rounds": 3}
job["train_script"] = str(Path(__file__).with_name("client.py"))
if kind == "adam":
    recipe = FedOptRecipe(
        **job,
        optimizer_args={"path": "torch.optim.Adam", "args": {"lr": 0.05}, "config_type": "dict"},
        aggregator=InTimeAccumulateWeightedAggregator(
            aggregation_weights={"site-2": 3.0}, expected_data_kind=DataKind.WEIGHT_DIFF
        ),
    )
elif kind == "differences":
    recipe = FedAvgRecipe(
        **job,
        train_args="--drop",
        params_transfer_type=TransferType.DIFF,
        server_expected_format=ExchangeFormat.PYTORCH,
        enable_tensor_disk_offload=True,
    )
elif kind == "scaffold":
    recipe = ScaffoldRecipe(**job | {"train_script": "stateful_client.py"})
elif kind == "sites":
    job["train_script"] = "stateful_client.py"
    recipe = FedAvgRecipe(**job, server_expected_format=ExchangeFormat.PYTORCH)
    external = {"launch_external_process": True, "command": sys.executable}
    set_per_site_config(recipe, {"site-1": {}, "site-2": {"train_args": "--crash-alone"}, "site-3": external})
elif kind == "sklearn":
    settings = {"loss": "log_loss", "learning_rate": "constant", "eta0": 0.05}
    recipe = SklearnFedAvgRecipe(
        min_clients=3, num_rounds=3, model_params=settings, train_script="sklearn_client.py"
    )
else:
    recipe = FedAvgRecipe(**job, train_args="--drop")
if kind != "unrecorded":
    record(recipe, "run", solo=kind in ("scaffold", "sites", "sklearn"))
if kind == "sites":
    value_at_sites(recipe, "run", "result.json", metric="accuracy", share_models=True)
recipe.add_server_config({"server": {"task_request_interval": 0.1}})
sites = {"clients": ["site-1", "site-2", "site-3"]} if kind == "sites" else {"num_clients": 3}
recipe.execute(SimEnv(**sites, workspace_root=str(Path("workspace").absolute())))
shutil.copy(next(Path("workspace").rglob("*.joblib" if kind == "sklearn" else "FL_global_model.pt")), "final")
