from pathlib import Path
from typing import Annotated

from typer import Option

import fedworth
from fedworth.cli.options import Json, Overwrite
from fedworth.cli.pay import Earlier, EitherFile, PolicyFile, load_result
from fedworth.errors import FedworthError


def report(
    result: EitherFile,
    pot: Annotated[str | None, Option(help="The amount to split. Without it, only values are shown.")] = None,
    policy: PolicyFile = None,
    earlier: Earlier = None,
    consortium: Annotated[str | None, Option(help="Its name, if the policy has none.")] = None,
    contact: Annotated[str | None, Option(help="Whom members should ask.  [default: the policy's]")] = None,
    date: Annotated[str | None, Option(help="The pages' date, as 2027-03-31.  [default: today]")] = None,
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
    from fedworth.report.statements import PAYOUT

    subject = load_result(result)
    if isinstance(subject, fedworth.Payout):
        if pot is not None or policy or earlier:
            raise FedworthError(f"{result} is a payout, and has its own pot, policy and earlier instalments.")
    elif pot is not None:
        subject = fedworth.pay(subject, pot, policy, earlier=earlier or ())
    elif policy or earlier:
        raise FedworthError("--policy and --earlier are for splitting a pot. Give one with --pot.")
    with fedworth.show_progress():
        page = write_report(
            subject, out, overwrite=overwrite, consortium=consortium, contact=contact, date=date
        )
    written = {"report": page}
    if isinstance(subject, fedworth.Payout):
        written |= {"payouts": out / PAYOUTS, "statements": out / STATEMENTS}
        written |= {"account": out / PAYOUT} if subject.earlier else {}
    if json:
        print_json(
            {name: str(path) for name, path in written.items()} | {"policy_warning": subject.policy_warning}
        )
        return
    warn(subject.policy_warning)
    say(*(f"{name.capitalize()}: {path}" for name, path in written.items()))
    if isinstance(subject, fedworth.Payout) and not (contact or subject.policy.contact):
        say("The statements name nobody to ask. Give one with --contact.")
