from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

import fedworth
from fedworth.cli.loading import factory
from fedworth.cli.options import Device, Json, Overwrite, RunFolder, Seed
from fedworth.errors import choose

if TYPE_CHECKING:
    from fedworth.estimators import Estimator

_METRICS = "accuracy, balanced-accuracy, macro-f1, auroc, log-loss, r2, squared-error, or file.py:function."


def value(
    run: RunFolder,
    model: Annotated[str | None, Option(help="package.module:factory or file.py:factory.")] = None,
    test: Annotated[
        str | None, Option(help="A factory of (inputs, labels), a Dataset or a DataLoader.")
    ] = None,
    game: Annotated[str, Option(help="replay, or, mr or gtg.")] = "replay",
    estimator: Annotated[
        str, Option(help="auto, exact, surrogate, tmc, adjusted-tmc, group-testing or leave-one-out.")
    ] = "auto",
    metric: Annotated[str, Option(help=_METRICS)] = "accuracy",
    budget: Annotated[int | None, Option(help="The most coalitions to score.")] = None,
    precision: Annotated[
        float | None, Option(help="The most of a pot that sampling may move.  [default: 0.01]")
    ] = None,
    tolerance: Annotated[
        float | None, Option(help="Where tmc and adjusted-tmc cut off.  [default: 0.01]")
    ] = None,
    seed: Seed = 0,
    device: Device = "auto",
    out: Annotated[Path | None, Option(help="Save the result in this JSON file, for `pay`.")] = None,
    overwrite: Overwrite = False,
    json: Json = False,
) -> None:
    """Compute each client's Shapley value.

    A run made by `simulate` needs neither --model nor --test.
    """
    from fedworth.cli.output import print_json, say
    from fedworth.cli.tables import result_document, show_result
    from fedworth.files import check_writable

    if out:
        check_writable(out, overwrite)
    with fedworth.show_progress():
        result = fedworth.value(
            run,
            factory(model)() if model else None,
            factory(test)() if test else None,
            game=game,
            estimator=estimator if tolerance is None else _with_tolerance(estimator, tolerance),
            metric=metric,
            budget=budget,
            precision=precision,
            seed=seed,
            device=device,
        )
    # Shown first, so that a failure to save loses nothing.
    if json:
        print_json(result_document(result))
    else:
        show_result(result)
    if out:
        result.save(out, overwrite=overwrite)
        if not json:
            say(f"Saved {out}.")


def _with_tolerance(estimator: str, tolerance: float) -> "Estimator":
    from fedworth.estimators import AdjustedTmc, Tmc

    return choose("estimator with a tolerance", estimator, {"tmc": Tmc, "adjusted-tmc": AdjustedTmc})(
        tolerance
    )
