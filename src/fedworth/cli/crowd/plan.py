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
from fedworth.errors import FedworthError, choose


def plan(
    devices: Annotated[Path, Argument(help="A table of device, time, cost, weight and, if known, rows.")],
    rate: Annotated[float | None, Option(help="Offer this rate, in place of the server's best.")] = None,
    threshold: Annotated[float, Option(help="Admit only devices with this theta or less.")] = 1.0,
    min_devices: Annotated[int | None, Option(help="Admit at least this many devices.")] = None,
    budget: Annotated[float | None, Option(help="The most that the rewards may sum to.")] = None,
    max_rounds: MaxRounds = None,
    pilot: Annotated[Path | None, Option(help="A pilot's saved result, to measure the worth from.")] = None,
    point_worth: Annotated[
        float | None,
        Option(help="With --pilot: what 0.01 of the metric is worth, in the costs' money."),
    ] = None,
    pilot_rows: Annotated[
        str | None,
        Option(metavar="TOTAL|TABLE", help="The pilot's rows: a total, or a table of device and rows."),
    ] = None,
    worth: Annotated[
        str | None,
        Option(help="Without --pilot: data, which grows with the data admitted, or theta. [default: data]"),
    ] = None,
    beta: Annotated[
        float | None,
        Option(help="What a perfect model from all the devices is worth, without --pilot."),
    ] = None,
    delta: Annotated[
        float | None, Option(help="Worth is scaled by 1 - 10^-(a * delta * (1 - theta) + b). [default: 10]")
    ] = None,
    a: Annotated[float | None, Option(help="See --delta. [default: 0.3]")] = None,
    b: Annotated[float | None, Option(help="See --delta. [default: 0]")] = None,
    epsilon: Epsilon = 1e-3,
    constant: Constant = None,
    pilot_rounds: PilotRounds = None,
    pilot_theta: PilotTheta = None,
    out: Annotated[Path | None, Option(help="Save every device's row in this CSV file.")] = None,
    plot: Plot = None,
    overwrite: Overwrite = False,
    json: Json = False,
) -> None:
    """The reward rate to offer, who would join, and what it costs."""
    from fedworth.crowd import lowest_rate, read_market, tables

    if out and out.exists() and devices.exists() and out.samefile(devices):
        raise FedworthError(f"{out} is the table of devices. Save the plan under another name.")
    if out:
        tables.check_table(out, overwrite)
    if plot:
        from fedworth.crowd import plots

        plots.check_picture(plot, overwrite)
    assumed = {"worth": worth, "beta": beta, "delta": delta, "a": a, "b": b}
    terms = _worth(pilot, point_worth, pilot_rows, {k: v for k, v in assumed.items() if v is not None})
    if pilot and pilot_rounds is None and pilot_theta is not None:
        pilot_rounds = terms["pilot"].result.rounds
    constant = task_constant(constant, pilot_rounds, pilot_theta, epsilon)
    terms |= {"max_rounds": max_rounds, "epsilon": epsilon, "constant": constant}
    market = read_market(devices)

    def offer(rate: float | None, **limits: Any) -> Any:
        return fedworth.crowd.plan(market, rate, threshold=threshold, **terms, **limits)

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
    _show_plan(chosen, options, json)


def _worth(
    pilot: Path | None, point_worth: float | None, rows: str | None, assumed: dict[str, Any]
) -> dict[str, Any]:
    """The keyword of `crowd.plan` that says what a model is worth."""
    from fedworth.crowd import DataWorth, Pilot, Server, tables

    if not pilot:
        if point_worth is not None or rows is not None:
            raise FedworthError("--point-worth and --pilot-rows need --pilot, which names its result.")
        kind = choose("worth", assumed.pop("worth", "data"), {"data": DataWorth, "theta": Server})
        return {"server": kind(**assumed)}
    if assumed:
        raise FedworthError(f"A pilot sets the model's worth. Leave out --{next(iter(assumed))}.")
    if point_worth is None:
        raise FedworthError("Say with --point-worth what 0.01 of the metric is worth, in the costs' money.")
    if rows is None or rows.isdecimal():
        return {"pilot": Pilot(pilot, point_worth, None if rows is None else int(rows))}
    if not Path(rows).is_file():
        raise FedworthError(f"--pilot-rows takes a total in plain digits or a table's file, not {rows!r}.")
    return {"pilot": Pilot(pilot, point_worth, tables.read_pilot_rows(Path(rows)))}


def _show_plan(chosen: Any, options: dict[str, Any], json: bool) -> None:
    from json import dumps

    from fedworth.cli.output import print_table, say
    from fedworth.crowd import tables, wording

    if json:
        others = {name: wording.plan_figures(option) for name, option in options.items()}
        # Each step takes a pass over the market, so a huge one gets only the first.
        further = [vars(step) for step in chosen.further(max(wording.SHOWN, 10**7 // len(chosen.market)))]
        tabled = {"options": others, "further": further, "devices": tables.device_columns(chosen)}
        # Not indented, which takes several times as long for a million devices.
        print(dumps(wording.plan_figures(chosen) | tabled))
        return
    say(*wording.describe_plan(chosen))
    print_table(*wording.options_table(options))
    if not chosen.admitted.all():
        print_table(*wording.further_table(chosen))
    print_table(*wording.devices_table(chosen), text_columns=2)
    if len(chosen.market) > wording.SHOWN:
        say(
            f"These are the {wording.SHOWN} cheapest of {len(chosen.market):,} devices. --out saves them all."
        )
