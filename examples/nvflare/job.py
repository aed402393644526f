"""Solo runs and FedAvg on scikit-learn's digits in NVFlare's simulator, then payouts.

python job.py [RUN]
"""

import sys
import tempfile
from pathlib import Path

import task
from nvflare.app_opt.pt.recipes import FedAvgRecipe
from nvflare.recipe import SimEnv

import fedworth
from fedworth.integrations.nvflare import record

run, model = sys.argv[1] if len(sys.argv) > 1 else "run", task.Perceptron()
script = str(Path(__file__).with_name("client.py"))
recipe = FedAvgRecipe(name="digits", model=model, min_clients=3, num_rounds=3, train_script=script)
record(recipe, run, solo=True)
with tempfile.TemporaryDirectory() as workspace:
    recipe.execute(SimEnv(num_clients=3, workspace_root=workspace))

result = fedworth.value(run, model, task.test_set())
for client, amount in fedworth.pay(result, "10000.00").amounts.items():
    print(f"{client}: value {result.values[client]:.3f}, paid {amount}")
