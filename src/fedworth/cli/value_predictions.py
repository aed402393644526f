import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import fedworth
from fedworth.cli.loading import metric_choice
from fedworth.cli.options import Classes, Json, Overwrite
from fedworth.cli.value import (
    Budget,
    Cluster,
    EstimatorName,
    Metric,
    Out,
    PolicyFile,
    Precision,
    ValuationSeed,
    show_and_save,
)

Together = Annotated[str | None, Option(help="The joint model's column of predictions.  [default: together]")]
Ignore = Annotated[list[str] | None, Option(help="A column of the predictions to leave out. Repeat it.")]


def value_predictions(
    table: Annotated[Path, Argument(help="CSV, a spreadsheet or Parquet, with a row for each test row.")],
    weights: Annotated[
        str,
        Option(help="Each member's training rows: alice=1200,bob=800, or a table of member and weight."),
    ],
    label: Annotated[str | None, Option(help="The column of labels.  [default: label]")] = None,
    together: Together = None,
    classes: Classes = None,
    ignore: Ignore = None,
    policy: PolicyFile = None,
    estimator: EstimatorName = None,
    metric: Metric = None,
    baseline: Annotated[
        str | None, Option(help="What the gain counts from: chance or a score.  [default: chance]")
    ] = None,
    budget: Budget = None,
    precision: Precision = None,
    seed: ValuationSeed = None,
    cluster: Cluster = None,
    out: Out = None,
    overwrite: Overwrite = False,
    json: Json = False,
) -> None:
    """Compute Shapley values from a table of predictions.

    It has the labels, the joint model's predictions, and those of the model that each member trained alone:
    label,together,alice,bob. Probabilities of more than two classes take a column each: alice:cat.
    """
    from fedworth.files import check_writable
    from fedworth.names import agreed_names
    from fedworth.predictions.table import read_predictions, read_weights

    if out:
        check_writable(out, overwrite)
    terms = fedworth.Policy.load(policy) if policy else None
    sizes, names = read_weights(weights), agreed_names("classes", None, terms, classes)
    with fedworth.show_progress(), redirect_stdout(sys.stderr):
        result = fedworth.value_predictions(
            *read_predictions(table, sizes, label, together, names, ignore or ()),
            weights=sizes,
            metric=metric_choice(metric),
            classes=names,
            policy=terms,
            estimator=estimator,
            baseline=baseline,
            budget=budget,
            precision=precision,
            seed=seed,
            cluster=cluster,
        )
    show_and_save(result, out, overwrite, json)


def load_predictions(
    table: Path,
    result: fedworth.Result,
    label: str | None,
    together: str | None,
    classes: str | None,
    ignore: list[str] | None,
) -> dict[str, Any]:
    """The table that `result` was made from, as keywords for `verify`."""
    from fedworth.names import agreed_names
    from fedworth.predictions.table import read_predictions

    names = agreed_names("classes", None, result.policy, classes)
    members = [str(entry.client) for entry in result.attendance]
    return {
        "predictions": read_predictions(table, members, label, together, names, ignore or ()),
        "classes": names,
    }
