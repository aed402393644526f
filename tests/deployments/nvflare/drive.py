"""Run one job in the simulator, in the working folder."""

import shutil
import sys
from pathlib import Path

import task
from nvflare.apis.dxo import DataKind
from nvflare.app_common.aggregators import InTimeAccumulateWeightedAggregator
from nvflare.app_opt.pt.recipes import FedAvgRecipe, FedOptRecipe
from nvflare.client.config import ExchangeFormat, TransferType
from nvflare.recipe import SimEnv

from fedworth.integrations.nvflare import record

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
else:
    recipe = FedAvgRecipe(**job, train_args="--drop")
if kind != "unrecorded":
    record(recipe, "run")
recipe.execute(SimEnv(num_clients=3, workspace_root=str(Path("workspace").absolute())))
shutil.copy(next(Path("workspace").rglob("FL_global_model.pt")), "final.pt")
