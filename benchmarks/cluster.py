"""What a Ray cluster costs and gains. It uses the running cluster that RAY_ADDRESS names."""

import tempfile
from functools import partial
from pathlib import Path

import ray
from common import arguments, seconds

import fedworth
from fedworth.simulation import Retrain, Training, federate, load_data

if __name__ == "__main__":
    chosen = arguments(__doc__)
    data = load_data(chosen.data)
    ray.init(address="auto")
    print(
        f"Time on {ray.cluster_resources()['CPU']:.0f} CPUs of Ray over the time in this process; and that, in units of the first job"
    )
    with tempfile.TemporaryDirectory() as scratch:
        short = Training(rounds=3, epochs=1)
        perceptron, cnn = (
            federate(data, clients=n, model=model, training=short, rows=2000).record(Path(scratch, model))
            for n, model in [(10, "perceptron"), (7, "cnn")]
        )
        jobs = {
            "perceptron, 1,024 coalitions": partial(fedworth.value, perceptron),
            "CNN, 128 coalitions": partial(fedworth.value, cnn, estimator="exact"),
            "retraining, 32 coalitions": partial(
                fedworth.shapley, Retrain(federate(data, training=Training(epochs=3)))
            ),
        }
        jobs["perceptron, 1,024 coalitions"](cluster=True)  # starts the workers
        unit = None
        for name, job in jobs.items():
            local, remote = seconds(job), seconds(partial(job, cluster=True))
            unit = unit or local
            print(f"  {name}: {remote / local:.2f}; {local / unit:.0f}", flush=True)
