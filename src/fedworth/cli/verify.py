import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import fedworth
from fedworth.cli.loading import model_names
from fedworth.cli.options import Classes, Columns, Device, Json
from fedworth.cli.pay import Earlier, EitherFile, load_result
from fedworth.cli.value import Evaluate, Label, Model, Predict, Test, load_inputs
from fedworth.cli.value_predictions import Ignore, Together, load_predictions
from fedworth.errors import FedworthError

if TYPE_CHECKING:
    from fedworth.results import Result
    from fedworth.verification import Verification


def verify(
    result: EitherFile,
    statements: Annotated[
        list[Path] | None, Argument(help="Members' statements, or folders of them.")
    ] = None,
    pot: Annotated[str | None, Option(help="Show every amount of this pot.")] = None,
    policy: Annotated[Path | None, Option(help="The policy of the payout, if not the result's own.")] = None,
    earlier: Earlier = None,
    run: Annotated[Path | None, Option(help="The run's folder, to score every coalition again.")] = None,
    model: Model = None,
    predict: Predict = None,
    test: Test = None,
    label: Label = None,
    columns: Columns = None,
    classes: Classes = None,
    evaluate: Evaluate = None,
    predictions: Annotated[Path | None, Option(help="In place of --run: the table of predictions.")] = None,
    together: Together = None,
    ignore: Ignore = None,
    metric: Annotated[str | None, Option(help="file.py:function, if the result used one.")] = None,
    device: Device = "auto",
    json: Json = False,
) -> None:
    """Check a result, and statements made from it.

    The result alone is enough to recompute the values and every amount. The status is 1 if a figure differs.
    """
    from fedworth.cli.output import print_json, say
    from fedworth.cli.tables import payout_document, show_payout, warn

    subject = load_result(result)
    if not (loaded := subject.result if isinstance(subject, fedworth.Payout) else subject):
        raise FedworthError(f"{result} was made from plain values, so there is nothing to check it by.")
    with fedworth.show_progress(), redirect_stdout(sys.stderr):
        names = model_names(run, loaded.policy, columns, classes) if test else {}
        inputs = load_inputs(model, predict, test, None if predictions else label, evaluate, metric, **names)
        if predictions:
            inputs |= load_predictions(predictions, loaded, label, together, classes, ignore)
        found = fedworth.verify(
            subject,
            statements or (),
            pot=pot,
            policy=policy,
            earlier=earlier or (),
            run=run,
            device=device,
            **inputs,
        )
    if json:
        print_json(vars(found) | {"payout": found.payout and payout_document(found.payout)})
        return
    if found.payout and pot is not None:
        show_payout(found.payout, loaded)
    else:
        warn(found.policy_warning)
    say(f"Result {found.result_sha256}", *found.notes, *_findings(found, loaded))


def _findings(found: Verification, result: Result) -> list[str]:
    lines = [
        f"Checked: the values of {len(result.members):,} members follow from the "
        f"{found.coalitions:,} saved utilities."
    ]
    if found.payout and found.payout.earlier:
        lines.append(
            f"Checked: all {len(found.payout.chain)} instalments follow from their results, and come to "
            f"{found.payout.total:,f}."
        )
    if found.payout and found.statements:
        amounts, currency = found.payout.amounts, found.payout.policy.currency or ""
        lines += [
            f"Checked: the statement of {member}, for {amounts[member]:,f} of {found.payout.pot:,f}"
            + f" {currency}".rstrip()
            + "."
            for member in found.statements
        ]
    given, source = "--run and the test set", "the run and the test set"
    if result.evaluator == "predictions":
        given, source = "--predictions", "the predictions"
    if not found.rescored:
        return [
            *lines,
            f"Not checked: the utilities themselves. To rescore them, give {given}.",
        ]
    return [
        *lines,
        f"Checked: every coalition was rescored from {source}, by revision {result.revision} of "
        f"{result.game}, and the values are right to 0.1% of a pot. The largest difference in a utility was "
        f"{found.largest_difference:.2g}.",
    ]
