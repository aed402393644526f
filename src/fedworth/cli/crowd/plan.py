from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import fedworth
from fedworth.cli.crowd.options import Constant, Epsilon, MaxRounds, Plot
from fedworth.cli.options import Json, Overwrite
from fedworth.errors import FedworthError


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
