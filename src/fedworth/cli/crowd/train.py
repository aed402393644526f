from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import fedworth
from fedworth.cli.options import Json, Seed
from fedworth.errors import FedworthError, choose


def train(
    rows: Annotated[Path, Argument(help="A table with a device, a label and features in each row.")],
    loss: Annotated[str, Option(help="ridge or svm.")] = "ridge",
    theta: Annotated[float | None, Option(help="One accuracy for every device. [default: 0.5]")] = None,
    plan: Annotated[
        Path | None, Option(help="A file saved by `plan --out`: who trains, to which theta.")
    ] = None,
    label: Annotated[str, Option(help="The column to predict.")] = "label",
    device_column: Annotated[str, Option(help="The column that says who holds a row.")] = "device",
    penalty: Annotated[float, Option(help="The lambda of lambda * |w|^2 / 2.")] = 0.01,
    tolerance: Annotated[float, Option(help="Stop at a duality gap of this part of the objective.")] = 1e-6,
    max_rounds: Annotated[int, Option(help="Stop after this many rounds.")] = 10_000,
    seed: Seed = 0,
    json: Json = False,
) -> None:
    """Train a linear model by CoCoA+ on standardised features, and report the duality gap."""
    from fedworth.cli.output import print_json, print_table, say
    from fedworth.crowd import tables, training, wording

    if plan and theta is not None:
        raise FedworthError("A plan sets each device's θ. Give --plan or --theta, not both.")
    asked = tables.read_asked(plan) if plan else None
    table = tables.read_rows(rows, device_column, label, choose("loss", loss, training.LOSSES), asked)
    settings: dict[str, Any] = {"penalty": penalty, "tolerance": tolerance, "max_rounds": max_rounds}
    with fedworth.show_progress():
        fit = training.train(
            table.devices, loss, asked or (0.5 if theta is None else theta), seed=seed, **settings
        )
    weights, intercept = table.coefficients(fit)
    if json:
        history = [
            {"objective": each.objective, "gap": each.gap, "thetas": each.thetas.tolist()}
            for each in fit.history
        ]
        model = {"weights": weights, "intercept": intercept, "classes": table.classes}
        outcome = {"converged": fit.converged, "notes": fit.notes, "devices": fit.devices}
        outcome["constant"] = fit.constant
        print_json({**outcome, **model, "rounds": history})
        return
    say(f"{len(fit.devices):,} devices trained for {len(fit.history):,} rounds.", *fit.notes)
    if fit.constant:
        say(f"To plan the rounds of a training like this one, use --constant {fit.constant:.4g}.")
    print_table(*wording.rounds_table(fit), text_columns=0)
    coefficients = [*list(weights.items())[: wording.SHOWN], ("(intercept)", intercept)]
    print_table(["Feature", "Weight"], ([name, f"{weight:.6g}"] for name, weight in coefficients))
    if len(weights) > wording.SHOWN:
        say(f"These are the first {wording.SHOWN} of {len(weights):,} features. --json gives them all.")
    if table.classes:
        say("A positive output means {1!r}, and any other {0!r}.".format(*table.classes))
