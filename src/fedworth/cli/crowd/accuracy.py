from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import fedworth
from fedworth.cli.crowd.options import (
    Constant,
    Epsilon,
    MaxRounds,
    PilotRounds,
    PilotTheta,
    Plot,
    task_constant,
)
from fedworth.cli.options import Json, Overwrite
from fedworth.errors import FedworthError


def rounds(
    theta: Annotated[list[float], Argument(help="One or more local accuracies.")],
    epsilon: Epsilon = 1e-3,
    constant: Constant = None,
    pilot_rounds: PilotRounds = None,
    pilot_theta: PilotTheta = None,
    json: Json = False,
) -> None:
    """The bound on the rounds at a local accuracy."""
    from fedworth.cli.output import print_json, print_table
    from fedworth.crowd.threshold import whole_rounds

    constant = task_constant(constant, pilot_rounds, pilot_theta, epsilon)
    bounds = fedworth.crowd.rounds_needed(theta, epsilon, constant).tolist()
    needed = [whole_rounds(each, epsilon, constant) for each in theta]
    if json:
        print_json({"theta": theta, "bound": bounds, "rounds": needed})
    else:
        print_table(["θ", "Rounds"], zip(theta, needed, strict=True), text_columns=0)


def threshold(
    measured: Annotated[Path | None, Argument(help="A table with each device's measured theta.")] = None,
    devices: Annotated[int | None, Option(help="Without a table: how many devices. [default: 20]")] = None,
    low: Annotated[float | None, Option(help="Without a table: the best theta. [default: 0.1]")] = None,
    high: Annotated[float | None, Option(help="Without a table: the worst theta. [default: 0.9]")] = None,
    gamma: Annotated[float, Option(help="The weight of the model's quality, up to 1.")] = 1.0,
    eta: Annotated[float, Option(help="How fast quality rises as theta falls.")] = 1.0,
    zeta: Annotated[float, Option(help="The offset of that curve, 0 or less.")] = 0.0,
    max_rounds: MaxRounds = None,
    epsilon: Epsilon = 1e-3,
    constant: Constant = None,
    pilot_rounds: PilotRounds = None,
    pilot_theta: PilotTheta = None,
    plot: Plot = None,
    overwrite: Overwrite = False,
    json: Json = False,
) -> None:
    """The accuracy to ask for: a stricter one needs fewer rounds, and fewer devices meet it."""
    from fedworth.cli.output import print_json, say
    from fedworth.crowd import tables, wording

    constant = task_constant(constant, pilot_rounds, pilot_theta, epsilon)
    listed = tables.read_accuracies(measured) if measured else None
    cap: dict[str, Any] = {"max_rounds": max_rounds, "epsilon": epsilon, "constant": constant}
    best = fedworth.crowd.optimal_accuracy(devices, gamma, eta, zeta, low, high, measured=listed, **cap)
    if not best.participants:
        raise FedworthError(
            f"Nobody would join: the best threshold is the lowest θ, {best.low:g}, which no device is "
            "expected to meet. More devices or rounds, a smaller gamma or a zeta nearer 0 would raise it."
        )
    if plot:
        from fedworth.crowd.plots import plot_threshold, save_picture

        save_picture(plot_threshold(best), plot, overwrite=overwrite)
    if json:
        print_json({field.name: getattr(best, field.name) for field in fields(best) if field.repr})
    else:
        say(*wording.describe_threshold(best))
