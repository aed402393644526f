from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import fedworth
from fedworth.cli.options import Json, RunFolder
from fedworth.errors import FedworthError

if TYPE_CHECKING:
    from fedworth.run import Solo


def inspect(run: RunFolder, json: Json = False) -> None:
    """Check a run, and show who took part and who has a solo run.

    The status is 1 if the run is damaged or incomplete, or if its aggregates break its server rule.
    """
    with fedworth.show_progress():
        opened = fedworth.Run(run)
    report(opened, json)


def report(opened: fedworth.Run, json: bool) -> None:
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


def describe(run: fedworth.Run) -> dict[str, Any]:
    from dataclasses import asdict

    from fedworth.aggregation.check import unchecked_rounds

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
        "unchecked": unchecked_rounds(run),
        "why_not_replayable": run.why_not_replayable,
        "solos": {client: list(map(asdict, solos)) for client, solos in run.solos.items()},
        "without_solo": [client for client in run.clients if client not in run.solos],
        "late_solo": [client for client in run.clients if any(s.late for s in run.solo_checkpoints(client))],
        "policy": run.policy,
        "columns": run.columns,
        "classes": run.classes,
        "incomplete": run.incomplete,
        "simulation": simulation.settings if simulation else None,
    }


def _authenticated(run: fedworth.Run, client: Any, numbers: Iterable[int]) -> str:
    proven = [run.rounds[number - 1].authenticated for number in numbers]
    answers = {"unknown" if clients is None else "yes" if client in clients else "no" for clients in proven}
    return answers.pop() if len(answers) == 1 else "at times" if "yes" in answers else "no"


def _show(summary: dict[str, Any], run: fedworth.Run) -> None:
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
    say(*(f"{term.title()}: {', '.join(summary[term])}." for term in ("columns", "classes") if summary[term]))
    restarts = ", ".join(map(str, summary["restarts"]))
    say(f"Server: {run.server}" + (f", restarted before round {restarts}." if restarts else "."))
    if settings := summary["simulation"]:
        say(
            "Simulated: "
            + ", ".join(f"{name} {value}" for name, value in settings.items() if name != "digest")
            + "."
        )
    print_table(
        ["Client", "Rounds", "First", "Last", "Weight", "Authenticated", *["Solo rounds"] * bool(run.solos)],
        (
            [
                client,
                len(weights),
                min(weights),
                max(weights),
                _range(list(weights.values())),
                summary["authenticated"][client],
                *[_checkpoints(run.solos.get(client, ()))] * bool(run.solos),
            ]
            for client, weights in summary["weights"].items()
        ),
    )
    rule = "is its round's weighted mean" if run.server.is_plain else "follows the server's rule"
    computed, unchecked = len(summary["computed"]), len(summary["unchecked"])
    all_follow = summary["fedavg"] and not computed and not unchecked
    say("Every file matches its hash." + f" Every aggregate {rule}." * all_follow)
    if unchecked:
        rest = f" Each of the rest {rule}." * (
            summary["fedavg"] and not computed and unchecked < len(run.rounds)
        )
        say(f"Nothing can check the aggregate in {unchecked} of {len(run.rounds)} rounds.{rest}")
    if computed:
        say(
            f"In {computed} of {len(run.rounds)} rounds the server's own model was not given, and the "
            "weighted mean stands in for it. Nothing there checks the weights or the server's rule."
        )
    say(*_about_solo_runs(summary))


def _about_solo_runs(summary: dict[str, Any]) -> Iterator[str]:
    if why := summary["why_not_replayable"]:
        yield f"The run cannot be replayed: {why}. Its values rest on solo runs."
    else:
        yield "The run can be replayed."
    if not summary["solos"]:
        yield "It has no solo runs, so nothing shows what a client could do alone."
        return
    lines = {
        "No solo run": summary["without_solo"],
        "Solo run added late, after its client had seen a global model": summary["late_solo"],
        "A solo run, but in no round": [
            client for client in summary["solos"] if client not in summary["weights"]
        ],
    }
    yield from (f"{what}: {', '.join(map(str, clients))}." for what, clients in lines.items() if clients)


def _checkpoints(solos: Sequence[Solo]) -> str:
    shown = [f"{solo.rounds}" + " (late)" * solo.late for solo in solos]
    return ", ".join(shown if len(shown) < 6 else [*shown[:2], "...", shown[-1]]) or "none"


def _range(numbers: list[float]) -> str:
    return " to ".join(f"{number:,.10g}" for number in sorted({min(numbers), max(numbers)}))
