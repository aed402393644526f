from typing import Annotated

from typer import Option

import fedworth
from fedworth.cli.inspect import describe
from fedworth.cli.loading import factory
from fedworth.cli.options import Device, Json, RunFolder, Seed

_SPLITS = (
    "The paper's iid, label-skew, size-skew, label-noise or feature-noise; or dirichlet-ALPHA, shards, "
    "heavy-noise, unique-classes, label-flipper or free-rider."
)


def simulate(
    run: RunFolder,
    data: Annotated[
        str,
        Option(help="mnist, digits, a folder of IDX files, or file.py:factory of (train, test)."),
    ] = "mnist",
    split: Annotated[str, Option(help=_SPLITS)] = "iid",
    clients: Annotated[int, Option(help="How many clients.")] = 5,
    model: Annotated[str, Option(help="perceptron, cnn, or file.py:factory.")] = "perceptron",
    rounds: Annotated[int, Option(help="Rounds of FedAvg.")] = 10,
    epochs: Annotated[int, Option(help="Local epochs in each round.")] = 10,
    batch: Annotated[int, Option(help="Rows in a minibatch.")] = 64,
    rate: Annotated[float, Option(help="The learning rate.")] = 0.01,
    optimizer: Annotated[str, Option(help="sgd or adam.")] = "sgd",
    momentum: Annotated[float, Option(help="SGD's momentum.")] = 0.0,
    proximal: Annotated[float, Option(help="FedProx's mu.")] = 0.0,
    turnout: Annotated[float, Option(help="The chance that a client takes part in a round.")] = 1.0,
    server: Annotated[
        str, Option(help="fedavg, fedavgm, fedadam, fedyogi or fedadagrad, as in fedavgm,momentum=0.9.")
    ] = "fedavg",
    rows: Annotated[int | None, Option(help="Use only this many training rows.")] = None,
    solo: Annotated[
        bool, Option(help="First train each client alone, which makes values truer and doubles the time.")
    ] = True,
    seed: Seed = 0,
    device: Device = "auto",
    resume: Annotated[bool, Option("--resume", help="Finish a simulation that was interrupted.")] = False,
    json: Json = False,
) -> None:
    """Train a federation on this machine, and record it.

    The defaults are the settings of the Adjusted OR-TMC paper.
    """
    from pathlib import Path

    from fedworth.cli.output import print_json, say
    from fedworth.simulation import Training, federate

    training = Training(rounds, epochs, batch, rate, optimizer, momentum, proximal, turnout, server)
    with fedworth.show_progress():
        federation = federate(
            factory(data)() if ":" in data and not Path(data).exists() else data,
            split,
            clients,
            factory(model) if ":" in model else model,
            training,
            rows=rows,
            seed=seed,
            device=device,
        )
        recorded = federation.record(run, solo=solo, resume=resume)
    if json:
        print_json(describe(recorded))
    else:
        say(
            f"Recorded {len(recorded.rounds)} rounds of {len(recorded.clients)} clients "
            f"({int(federation.sizes.sum()):,} training rows, split {split}) in {run}"
            + (", with their solo runs." if recorded.solos else ".")
        )
