import itertools
import tempfile
from pathlib import Path

import fedworth
from fedworth.cli.options import Json

POT, FOLDER = "10000.00", "fedworth-demo"


def demo(json: Json = False) -> None:
    """Train, value and pay a small federation. Needs no download.

    The report goes in a new folder, fedworth-demo.
    """
    from fedworth.cli.output import print_json, print_table, say
    from fedworth.cli.tables import payout_document, result_document, show_payout, show_result
    from fedworth.simulation.demo import MEMBERS, demo_federation

    with fedworth.show_progress(), tempfile.TemporaryDirectory() as scratch:
        federation = demo_federation()
        result = fedworth.value(federation.record(Path(scratch, "run")), device="cpu")
    payout = fedworth.pay(result, POT)
    if json:
        print_json(result_document(result) | payout_document(payout) | {"report": str(_keep(payout, result))})
        return
    say(f"Five members train a classifier of handwritten digits for {federation.training.rounds} rounds.")
    sizes = dict(zip(federation.clients, federation.sizes.tolist(), strict=True))
    print_table(
        ["Member", "Its part", "Rows"], ([name, MEMBERS[str(name)], size] for name, size in sizes.items()), 2
    )
    show_result(result)
    show_payout(payout, result)
    say("", f"The report is {_keep(payout, result)}")


def _keep(payout: fedworth.Payout, result: fedworth.Result) -> Path:
    """Write the report and the result in a folder that did not exist."""
    from fedworth.report import write_report

    names = itertools.chain([FOLDER], (f"{FOLDER}-{number}" for number in itertools.count(2)))
    folder = next(Path(name) for name in names if not Path(name).exists())
    report = write_report(payout, folder)
    result.save(folder / "result.json")
    return report.resolve()
