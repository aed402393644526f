from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import fedworth
from fedworth.cli.options import Json, Overwrite
from fedworth.errors import FedworthError

ResultFile = Annotated[Path, Argument(metavar="RESULT", help="A file saved by `value --out`.")]
PolicyFile = Annotated[Path | None, Option(help="Split under this policy, in place of the result's own.")]


def pay(
    result: ResultFile,
    pot: Annotated[str, Option(help="The amount to split, such as 10000 or 2500.50.")],
    policy: PolicyFile = None,
    csv: Annotated[Path | None, Option(help="Save the amounts in this CSV file.")] = None,
    overwrite: Overwrite = False,
    json: Json = False,
) -> None:
    """Split a pot by value.

    With no policy, amounts are in proportion to the positive values.
    """
    from fedworth.cli.output import print_json, say
    from fedworth.cli.tables import payout_document, show_payout, show_signs

    loaded = load_result(result)
    payout = fedworth.pay(loaded, pot, policy)
    if csv:
        payout.save_csv(csv, overwrite=overwrite)
    if json:
        print_json(payout_document(payout))
        return
    show_payout(payout, loaded)
    show_signs(loaded)
    if csv:
        say(f"Saved {csv}.")


def load_result(path: Path) -> "fedworth.Result":
    if path.is_dir():
        raise FedworthError(f"{path} is a folder. Pay from a result: fedworth value {path} --out result.json")
    return fedworth.Result.load(path)
