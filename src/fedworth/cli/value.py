from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

import fedworth
from fedworth.cli.loading import factory, function, load_test_set
from fedworth.cli.options import Device, Json, Overwrite, RunFolder
from fedworth.errors import FedworthError, choose

if TYPE_CHECKING:
    from fedworth.estimators import Estimator

_METRICS = "accuracy, balanced-accuracy, macro-f1, auroc, log-loss, r2, squared-error, or file.py:function."
Model = Annotated[str | None, Option(help="package.module:factory or file.py:factory.")]
Test = Annotated[
    str | None, Option(help="A data file, or a factory of (inputs, labels), a Dataset or a DataLoader.")
]
Label = Annotated[str | None, Option(help="The column or array of labels in the test set's file.")]


def value(
    run: RunFolder,
    model: Model = None,
    test: Test = None,
    label: Label = None,
    policy: Annotated[Path | None, Option(help="The agreed policy, a TOML file.")] = None,
    game: Annotated[str | None, Option(help="replay, or, mr or gtg.  [default: replay]")] = None,
    estimator: Annotated[
        str | None, Option(help="auto, exact, surrogate, tmc, adjusted-tmc, group-testing or leave-one-out.")
    ] = None,
    metric: Annotated[str | None, Option(help=f"{_METRICS}  [default: accuracy]")] = None,
    budget: Annotated[int | None, Option(help="The most coalitions to use.")] = None,
    precision: Annotated[
        float | None, Option(help="The most of a pot that sampling may move.  [default: 0.01]")
    ] = None,
    tolerance: Annotated[
        float | None, Option(help="Where tmc and adjusted-tmc cut off.  [default: 0.01]")
    ] = None,
    seed: Annotated[int | None, Option(help="Fixes everything random.  [default: 0]")] = None,
    device: Device = "auto",
    cluster: Annotated[str | None, Option(help="The address of a Ray cluster to score on, or auto.")] = None,
    allow_incomplete: Annotated[
        bool, Option("--allow-incomplete", help="Value the intact rounds of a run whose recording failed.")
    ] = False,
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
    terms = fedworth.Policy.load(policy) if policy else None
    method: str | Estimator | None = estimator
    if tolerance is not None:
        method = _with_tolerance(estimator or (terms and terms.estimator) or "auto", tolerance)
    with fedworth.show_progress():
        result = fedworth.value(
            run,
            **load_inputs(model, test, label, metric),
            policy=terms,
            game=game,
            estimator=method,
            budget=budget,
            precision=precision,
            seed=seed,
            device=device,
            cluster=cluster,
            allow_incomplete=allow_incomplete,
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


def load_inputs(model: str | None, test: str | None, label: str | None, metric: str | None) -> dict[str, Any]:
    """The model, test set and metric named on the command line, as keywords."""
    if label is not None and not test:
        raise FedworthError("--label needs a test set in a file. Give one with --test.")
    return {
        "model": factory(model)() if model else None,
        "test": load_test_set(test, label) if test else None,
        "metric": function(metric) if metric and ":" in metric else metric,
    }


def _with_tolerance(estimator: str, tolerance: float) -> "Estimator":
    from fedworth.estimators import AdjustedTmc, Tmc

    return choose("estimator with a tolerance", estimator, {"tmc": Tmc, "adjusted-tmc": AdjustedTmc})(
        tolerance
    )
