"""Options that several of the crowd commands share."""

from pathlib import Path
from typing import Annotated

from typer import Option

from fedworth.errors import FedworthError

Epsilon = Annotated[float, Option(help="The global accuracy to reach.")]
Constant = Annotated[
    float | None,
    Option(help="The one in rounds = constant * ln(1/epsilon) / (1 - theta), as `crowd train` gives it."),
]
PilotRounds = Annotated[
    int | None, Option(help="In place of --constant: the rounds that a pilot took to reach epsilon.")
]
PilotTheta = Annotated[float | None, Option(help="The loosest theta of that pilot's devices.")]
MaxRounds = Annotated[int | None, Option(help="Ask for a theta that needs no more rounds than this.")]
Plot = Annotated[Path | None, Option(help="Draw the server's utility in this .png, .svg or .pdf file.")]


def task_constant(
    constant: float | None, pilot_rounds: int | None, pilot_theta: float | None, epsilon: float
) -> float | None:
    """The constant of equation 3, as given or from a pilot's figures."""
    from fedworth.crowd import rounds_constant

    if pilot_rounds is None and pilot_theta is None:
        return constant
    if constant is not None:
        raise FedworthError("--pilot-rounds and --pilot-theta set the constant. Give them or --constant.")
    if pilot_rounds is None or pilot_theta is None:
        raise FedworthError("The constant takes both --pilot-rounds and --pilot-theta.")
    return rounds_constant(pilot_rounds, pilot_theta, epsilon)
