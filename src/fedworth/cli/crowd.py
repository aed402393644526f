"""`fedworth crowd`: what to ask of devices, what to offer them, and training with those who accept."""

from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option, Typer

import fedworth
from fedworth.cli.options import Json, Overwrite, Seed
from fedworth.errors import FedworthError, choose

app = Typer(
    help="Choose the accuracy to ask of devices, price it, and train with those who accept.\n\n"
    "Theta is a device's relative accuracy on its own problem: 0 is exact, and 1 is no work at all.",
    no_args_is_help=True,
    rich_markup_mode=None,
)

Epsilon = Annotated[float, Option(help="The global accuracy to reach.")]
Constant = Annotated[float, Option(help="The constant in rounds = constant * ln(1/epsilon) / (1 - theta).")]
MaxRounds = Annotated[int | None, Option(help="Ask for a theta that needs no more rounds than this.")]
Plot = Annotated[Path | None, Option(help="Draw the server's utility in this .png, .svg or .pdf file.")]


@app.command()
def rounds(
    theta: Annotated[list[float], Argument(help="One or more local accuracies.")],
    epsilon: Epsilon = 1e-3,
    constant: Constant = 1.0,
    json: Json = False,
) -> None:
    """The bound on the rounds at a local accuracy."""
    from fedworth.cli.output import print_json, print_table
    from fedworth.crowd.threshold import whole_rounds

    needed = [whole_rounds(each, epsilon, constant) for each in theta]
    if json:
        bounds = fedworth.crowd.rounds_needed(theta, epsilon, constant).tolist()
        print_json({"theta": theta, "bound": bounds, "rounds": needed})
    else:
        print_table(["θ", "Rounds"], zip(theta, needed, strict=True), text_columns=0)


@app.command()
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
    constant: Constant = 1.0,
    plot: Plot = None,
    overwrite: Overwrite = False,
    json: Json = False,
) -> None:
    """The accuracy to ask for: a stricter one needs fewer rounds, and fewer devices meet it."""
    from fedworth.cli.output import print_json, say
    from fedworth.crowd import tables, wording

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


@app.command()
def plan(
    devices: Annotated[Path, Argument(help="A CSV file or spreadsheet of device, time, cost and weight.")],
    rate: Annotated[float | None, Option(help="Offer this rate, in place of the server's best.")] = None,
    threshold: Annotated[float, Option(help="Admit only devices with this theta or less.")] = 1.0,
    min_devices: Annotated[int | None, Option(help="Admit at least this many devices.")] = None,
    budget: Annotated[float | None, Option(help="The most that the rewards may sum to.")] = None,
    max_rounds: MaxRounds = None,
    beta: Annotated[float, Option(help="What a perfect model is worth, in the money of the costs.")] = 10.0,
    delta: Annotated[float, Option(help="Worth is beta * (1 - 10^-(a * delta * (1 - theta) + b)).")] = 10.0,
    a: Annotated[float, Option(help="See --delta.")] = 0.3,
    b: Annotated[float, Option(help="See --delta.")] = 0.0,
    epsilon: Epsilon = 1e-3,
    constant: Constant = 1.0,
    out: Annotated[Path | None, Option(help="Save every device's row in this CSV file.")] = None,
    plot: Plot = None,
    overwrite: Overwrite = False,
    json: Json = False,
) -> None:
    """The reward rate to offer, who would join, and what it costs."""
    from fedworth.crowd import Server, lowest_rate, read_market, tables

    if out and out.exists() and devices.exists() and out.samefile(devices):
        raise FedworthError(f"{out} is the table of devices. Save the plan under another name.")
    if out:
        tables.check_table(out, overwrite)
    if plot:
        from fedworth.crowd import plots

        plots.check_picture(plot, overwrite)
    terms: dict[str, Any] = {"max_rounds": max_rounds, "epsilon": epsilon, "constant": constant}
    server, market = Server(beta, delta, a, b), read_market(devices)

    def offer(rate: float | None, **limits: Any) -> Any:
        return fedworth.crowd.plan(market, rate, threshold=threshold, server=server, **terms, **limits)

    chosen = offer(rate, min_devices=min_devices, budget=budget)
    options = {"As offered" if rate else "Best within budget" if budget else "Server's best": chosen}
    if rate or budget:
        best = offer(None, min_devices=min_devices or 1)
        options["Server's best"] = best if rate or best.total_cost > budget else chosen
    for count in sorted({min_devices or 1, len(market)}):
        options[f"Lowest for {count:,}"] = offer(lowest_rate(market, chosen.threshold, count))
    if out:
        tables.save_plan(chosen, out, overwrite=overwrite)
    if plot:
        plots.save_picture(plots.plot_rates(chosen), plot, overwrite=overwrite)
    _show_plan(chosen, options, min_devices, json)


def _show_plan(chosen: Any, options: dict[str, Any], min_devices: int | None, json: bool) -> None:
    from json import dumps

    from fedworth.cli.output import print_table, say
    from fedworth.crowd import tables, wording

    if json:
        others = {name: wording.plan_figures(option) for name, option in options.items()}
        # Not indented, which takes several times as long for a million devices.
        print(
            dumps(
                wording.plan_figures(chosen) | {"options": others, "devices": tables.device_columns(chosen)}
            )
        )
        return
    say(*wording.describe_plan(chosen))
    if min_devices is None and "As offered" not in options and not chosen.admitted.all():
        say(
            "Only the worst θ adds to a model's worth, so few devices look best. --min-devices asks for more."
        )
    print_table(*wording.options_table(options))
    print_table(*wording.devices_table(chosen), text_columns=2)
    if len(chosen.market) > wording.SHOWN:
        say(
            f"These are the {wording.SHOWN} cheapest of {len(chosen.market):,} devices. --out saves them all."
        )


@app.command()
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
        print_json({**outcome, **model, "rounds": history})
        return
    say(f"{len(fit.devices):,} devices trained for {len(fit.history):,} rounds.", *fit.notes)
    print_table(*wording.rounds_table(fit), text_columns=0)
    coefficients = [*list(weights.items())[: wording.SHOWN], ("(intercept)", intercept)]
    print_table(["Feature", "Weight"], ([name, f"{weight:.6g}"] for name, weight in coefficients))
    if len(weights) > wording.SHOWN:
        say(f"These are the first {wording.SHOWN} of {len(weights):,} features. --json gives them all.")
    if table.classes:
        say("A positive output means {1!r}, and any other {0!r}.".format(*table.classes))
