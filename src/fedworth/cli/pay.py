from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import fedworth
from fedworth.cli.options import Json
from fedworth.errors import FedworthError


def pay(
    result: Annotated[Path, Argument(help="A file saved by `value --out`.")],
    pot: Annotated[str, Option(help="The amount to split, such as 10000 or 2500.50.")],
    json: Json = False,
) -> None:
    """Split a pot in proportion to the positive values."""
    from fedworth.cli.output import print_json
    from fedworth.cli.tables import payout_document, show_payout

    if result.is_dir():
        raise FedworthError(
            f"{result} is a folder. Pay from a result: fedworth value {result} --out result.json"
        )
    loaded = fedworth.Result.load(result)
    payout = fedworth.pay(loaded, pot)
    if json:
        print_json(payout_document(payout))
    else:
        show_payout(payout, loaded)
