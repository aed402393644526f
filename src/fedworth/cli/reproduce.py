from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import fedworth
from fedworth.cli.options import Device, Json, Seed
from fedworth.errors import choose

if TYPE_CHECKING:
    import pandas as pd

_STUDIES = {name: name for name in ("paper", "fidelity", "crowd")}


def reproduce(
    out: Annotated[Path, Argument(help="A folder for the CSV files and plots.")] = Path("reproduction"),
    data: Annotated[str, Option(help="mnist, digits or a folder of IDX files.")] = "mnist",
    study: Annotated[
        list[str] | None, Option(help="paper, fidelity or crowd. Repeat it for several.  [default: all]")
    ] = None,
    clients: Annotated[
        list[int] | None, Option(help="5 or 10, in the paper's experiment.  [default: both]")
    ] = None,
    retrain_up_to: Annotated[
        int, Option(help="Retrain for no more clients than this. Ten take 32 times five.")
    ] = 10,
    quick: Annotated[bool, Option("--quick", help="Scale everything down to under two minutes.")] = False,
    seed: Seed = 0,
    device: Device = "auto",
    json: Json = False,
) -> None:
    """Rerun the papers' experiments, and hold every game against retraining.

    At full size this takes hours on a CPU. Run it again with the same folder to resume.
    """
    from fedworth.cli.output import print_json, say
    from fedworth.simulation import load_data
    from fedworth.studies.reproduce import SCALED_DOWN, Reproduction

    chosen = {choose("study", name, _STUDIES) for name in study or _STUDIES}
    tables: dict[str, pd.DataFrame] = {}
    with fedworth.show_progress():
        reproduction = Reproduction(load_data(data), out, quick, seed, device)
        if "paper" in chosen:
            tables["paper"] = reproduction.paper(clients or [5, 10], retrain_up_to)
        if "fidelity" in chosen:
            tables["fidelity"] = reproduction.fidelity()
        findings = reproduction.crowd() if "crowd" in chosen else []
    if json:
        rows = {
            name: table.astype(object).where(table.notna(), None).to_dict("records")
            for name, table in tables.items()
        }
        print_json({"scaled_down": quick, **rows, "crowd": findings})
        return
    if "paper" in tables:
        _show_paper(tables["paper"])
    if "fidelity" in tables:
        _show_fidelity(tables["fidelity"])
    say(*findings, f"Wrote the CSV files and plots in {out}.", *[SCALED_DOWN] * quick)


def _show_paper(summary: pd.DataFrame) -> None:
    from fedworth.cli.output import print_table, say

    for (clients, rounds), panel in summary.groupby(["clients", "rounds"]):
        if panel["aed"].notna().any():
            say(f"{clients} clients, {rounds} rounds: average Euclidean distance from exact retraining")
            distances = panel.pivot_table("aed", "method", "case", sort=False)
            print_table(["Method", *distances], _rows(distances, ".3f"))
    say("Seconds, the mean over cases, by clients x rounds")
    seconds = summary.pivot_table("seconds", "method", ["clients", "rounds"], sort=False)
    print_table(
        ["Method", *(" x ".join(map(str, size)) for size in seconds.columns)],
        _rows(seconds, ".2f"),
    )


def _show_fidelity(errors: pd.DataFrame) -> None:
    from fedworth.cli.output import print_table, say

    say("Part of a pot paid to the wrong clients, against exact retraining, on the harder splits")
    means = errors.pivot_table("misallocated", "method", "regime", sort=False)
    print_table(["Method", *means], _rows(means, ".1%"))


def _rows(table: pd.DataFrame, style: str) -> list[list[Any]]:
    return [
        [name, *(format(cell, style) if cell == cell else "" for cell in row)]
        for name, *row in table.itertuples()
    ]
