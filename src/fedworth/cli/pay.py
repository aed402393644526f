from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import fedworth
from fedworth.cli.options import Json, Overwrite
from fedworth.errors import FedworthError

ResultFile = Annotated[Path, Argument(metavar="RESULT", help="A file saved by `value --out`.")]
PolicyFile = Annotated[Path | None, Option(help="Split under this policy, in place of the result's own.")]
Earlier = Annotated[
    list[Path] | None,
    Option(help="The last payout of this run, saved by `pay --out`, if this is an instalment."),
]
EitherFile = Annotated[Path, Argument(metavar="RESULT", help="A file saved by `value --out` or `pay --out`.")]


def pay(
    result: ResultFile,
    pot: Annotated[str, Option(help="The amount to split, such as 10000 or 2500.50.")],
    policy: PolicyFile = None,
    earlier: Earlier = None,
    out: Annotated[
        Path | None, Option(help="Save the payout in this JSON file, for the next instalment.")
    ] = None,
    csv: Annotated[Path | None, Option(help="Save the amounts in this CSV file.")] = None,
    overwrite: Overwrite = False,
    json: Json = False,
) -> None:
    """Split a pot by value.

    With no policy, amounts are in proportion to the positive values.
    """
    from fedworth.cli.output import print_json, say
    from fedworth.cli.tables import payout_document, show_payout, show_signs
    from fedworth.files import check_writable

    loaded = load_result(result)
    if isinstance(loaded, fedworth.Payout):
        raise FedworthError(f"{result} is a payout. Pay from a result, and give this file with --earlier.")
    payout = fedworth.pay(loaded, pot, policy, earlier=earlier or ())
    for path in filter(None, [out, csv]):
        check_writable(path, overwrite)
    if out:
        payout.save(out, overwrite=overwrite)
    if csv:
        payout.save_csv(csv, overwrite=overwrite)
    if json:
        print_json(payout_document(payout))
        return
    show_payout(payout, loaded)
    show_signs(loaded)
    say(*(f"Saved {path}." for path in (out, csv) if path))


def load_result(path: Path) -> fedworth.Result | fedworth.Payout:
    from fedworth.payouts.payout import load_either

    if path.is_dir():
        raise FedworthError(f"{path} is a folder. Pay from a result: fedworth value {path} --out result.json")
    return load_either(path)
