from flwr.app import ArrayRecord, Context
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

import fedworth
from digits_app import task
from fedworth.integrations.flower import record

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    run, model = context.run_config["run"], task.make_model()
    strategy = FedAvg(min_train_nodes=3, min_available_nodes=3, fraction_evaluate=0)
    strategy = record(strategy, run, solo=True)
    strategy.start(grid, ArrayRecord(model.state_dict()), num_rounds=context.run_config["rounds"])

    result = fedworth.value(run, model, task.test_set())
    for client, amount in fedworth.pay(result, "10000.00").amounts.items():
        print(f"{client}: value {result.values[client]:.3f}, paid {amount}")
