from pathlib import Path
from typing import Annotated

from typer import Option

import fedworth
from fedworth.cli.options import Json, Overwrite
from fedworth.cli.pay import PolicyFile, ResultFile, load_result
from fedworth.errors import FedworthError


def report(
    result: ResultFile,
    pot: Annotated[str | None, Option(help="The amount to split. Without it, only values are shown.")] = None,
    policy: PolicyFile = None,
    out: Annotated[Path, Option(help="The folder to write in.")] = Path("report"),
    overwrite: Overwrite = False,
    json: Json = False,
) -> None:
    """Write the report, and each member's statement.

    The report shows everyone's figures. A statement shows one member's.
    """
    from fedworth.cli.output import print_json, say
    from fedworth.cli.tables import warn
    from fedworth.report.folder import PAYOUTS, STATEMENTS, write_report

    if policy and pot is None:
        raise FedworthError("A policy splits a pot. Give one with --pot.")
    loaded = load_result(result)
    subject = loaded if pot is None else fedworth.pay(loaded, pot, policy)
    with fedworth.show_progress():
        written = {"report": write_report(subject, out, overwrite=overwrite)}
    if pot is not None:
        written |= {"payouts": out / PAYOUTS, "statements": out / STATEMENTS}
    if json:
        print_json(
            {name: str(path) for name, path in written.items()} | {"policy_warning": subject.policy_warning}
        )
        return
    warn(subject.policy_warning)
    say(*(f"{name.capitalize()}: {path}" for name, path in written.items()))
