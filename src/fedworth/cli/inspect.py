from collections.abc import Iterable
from typing import Any

import fedworth
from fedworth.cli.options import Json, RunFolder
from fedworth.errors import FedworthError


def inspect(run: RunFolder, json: Json = False) -> None:
    """Check a run, and show who took part.

    The status is 1 if the run is damaged or incomplete, or if its aggregates break its server rule.
    """
    with fedworth.show_progress():
        opened = fedworth.Run(run)
    report(opened, json)


def report(opened: "fedworth.Run", json: bool) -> None:
    from fedworth.aggregation.check import averaged_keys, check_aggregates
    from fedworth.cli.output import print_json

    refusal = None
    with fedworth.show_progress():
        try:
            check_aggregates(opened, averaged_keys(opened))
        except FedworthError as error:
            refusal = error
    summary = describe(opened) | {"fedavg": refusal is None}
    if json:
        print_json(summary)
    else:
        _show(summary, opened)
    if refusal:
        raise refusal
    opened.check_complete()


def describe(run: "fedworth.Run") -> dict[str, Any]:
    weights, simulation = run.weights_by_client(), run.simulation()
    return {
        "path": str(run.path),
        "fingerprint": run.fingerprint,
        "rounds": len(run.rounds),
        "clients": list(run.clients),
        "tensors": len(run.shapes),
        "numbers": sum(shape.numel() for shape in run.shapes.values()),
        "bytes": run.size,
        "weights": weights,
        "authenticated": {client: _authenticated(run, client, rounds) for client, rounds in weights.items()},
        "server": run.server.model_dump(),
        "restarts": [round_.number for round_ in run.rounds[1:] if round_.fresh_server],
        "computed": [round_.number for round_ in run.rounds if round_.computed],
        "policy": run.policy,
        "incomplete": run.incomplete,
        "simulation": simulation.settings if simulation else None,
    }


def _authenticated(run: "fedworth.Run", client: Any, numbers: Iterable[int]) -> str:
    proven = [run.rounds[number - 1].authenticated for number in numbers]
    answers = {"unknown" if clients is None else "yes" if client in clients else "no" for clients in proven}
    return answers.pop() if len(answers) == 1 else "at times" if "yes" in answers else "no"


def _show(summary: dict[str, Any], run: "fedworth.Run") -> None:
    from rich.filesize import decimal

    from fedworth.cli.output import print_table, say

    say(
        "{path}: {count} clients, {rounds} rounds, {numbers:,} numbers in {tensors} tensors, {size}.".format(
            count=len(summary["clients"]), size=decimal(summary["bytes"]), **summary
        ),
        f"Fingerprint {summary['fingerprint']}",
    )
    if run.policy:
        say(f"Policy {run.policy}")
    restarts = ", ".join(map(str, summary["restarts"]))
    say(f"Server: {run.server}" + (f", restarted before round {restarts}." if restarts else "."))
    if settings := summary["simulation"]:
        say(
            "Simulated: "
            + ", ".join(f"{name} {value}" for name, value in settings.items() if name != "digest")
            + "."
        )
    print_table(
        ["Client", "Rounds", "First", "Last", "Weight", "Authenticated"],
        (
            [
                client,
                len(weights),
                min(weights),
                max(weights),
                _range(list(weights.values())),
                summary["authenticated"][client],
            ]
            for client, weights in summary["weights"].items()
        ),
    )
    rule = "is its round's weighted mean" if run.server.is_plain else "follows the server's rule"
    computed = len(summary["computed"])
    say("Every file matches its hash." + f" Every aggregate {rule}." * (summary["fedavg"] and not computed))
    if computed:
        say(
            f"In {computed} of {len(run.rounds)} rounds the server's own model was not given, and the "
            "weighted mean stands in for it. Nothing there checks the weights or the server's rule."
        )


def _range(numbers: list[float]) -> str:
    return " to ".join(f"{number:,.10g}" for number in sorted({min(numbers), max(numbers)}))
