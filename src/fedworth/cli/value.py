import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

import fedworth
from fedworth.cli.loading import factory, function, load_test_set, metric_choice, model_names
from fedworth.cli.options import Classes, Columns, Device, Json, Overwrite, RunFolder
from fedworth.errors import FedworthError, choose

if TYPE_CHECKING:
    from fedworth.estimators import Estimator

_METRICS = (
    "accuracy, balanced-accuracy, macro-f1, auroc, average-precision, log-loss, perplexity, brier, dice, "
    "iou, r2, squared-error, absolute-error, c-index, or a function such as sklearn.metrics:f1_score."
)
Model = Annotated[str | None, Option(help="package.module:factory or file.py:factory of a PyTorch module.")]
Predict = Annotated[str | None, Option(help="In place of --model: file.py:function of weights and inputs.")]
Evaluate = Annotated[str | None, Option(help="In place of --model and --test: file.py:function of weights.")]
Test = Annotated[
    str | None, Option(help="A data file, or a factory of (inputs, labels), a Dataset or a DataLoader.")
]
Label = Annotated[str | None, Option(help="The column or array of labels in the test set's file.")]
PolicyFile = Annotated[Path | None, Option(help="The agreed policy, a TOML file.")]
EstimatorName = Annotated[
    str | None,
    Option(help="auto, exact, sampled-rows, surrogate, tmc, adjusted-tmc, group-testing or leave-one-out."),
]
Metric = Annotated[str | None, Option(help=f"{_METRICS}  [default: accuracy]")]
Budget = Annotated[int | None, Option(help="The most coalitions to use.")]
Precision = Annotated[float | None, Option(help="The most of a pot that sampling may move.  [default: 0.01]")]
ValuationSeed = Annotated[int | None, Option(help="Fixes everything random.  [default: 0]")]
Cluster = Annotated[str | None, Option(help="The address of a Ray cluster to score on, or auto.")]
Out = Annotated[Path | None, Option(help="Save the result in this JSON file, for `pay`.")]


def value(
    run: RunFolder,
    model: Model = None,
    predict: Predict = None,
    test: Test = None,
    label: Label = None,
    columns: Columns = None,
    classes: Classes = None,
    evaluate: Evaluate = None,
    policy: PolicyFile = None,
    game: Annotated[str | None, Option(help="auto, replay, blend, or, mr or gtg.  [default: auto]")] = None,
    estimator: EstimatorName = None,
    metric: Metric = None,
    baseline: Annotated[
        str | None,
        Option(help="What the gain counts from: auto, initial, chance or a score.  [default: auto]"),
    ] = None,
    budget: Budget = None,
    precision: Precision = None,
    tolerance: Annotated[
        float | None, Option(help="Where tmc and adjusted-tmc cut off.  [default: 0.01]")
    ] = None,
    seed: ValuationSeed = None,
    rounds: Annotated[int | None, Option(help="Value only the first so many rounds.")] = None,
    device: Device = "auto",
    cluster: Cluster = None,
    allow_incomplete: Annotated[
        bool, Option("--allow-incomplete", help="Value the intact rounds of a run whose recording failed.")
    ] = False,
    class_axis: Annotated[str | None, Option(help="The outputs' axis of classes: 1, -1 or none.")] = None,
    output: Annotated[str | None, Option(help="The key or position of the model's output to score.")] = None,
    buffers: Annotated[
        list[str] | None, Option(help="Keys that hold statistics. Repeat it, or use *.")
    ] = None,
    output_layer: Annotated[list[str] | None, Option(help="The last layer's keys, or their prefix.")] = None,
    as_given: Annotated[list[str] | None, Option(help="Tensors that the run lacks on purpose.")] = None,
    without_site: Annotated[
        list[str] | None, Option(help="Leave out this site's scores from --evaluate.")
    ] = None,
    out: Out = None,
    overwrite: Overwrite = False,
    json: Json = False,
) -> None:
    """Compute each client's Shapley value.

    A run made by `simulate` needs neither --model nor --test.
    """
    from fedworth.files import check_writable

    if out:
        check_writable(out, overwrite)
    terms = fedworth.Policy.load(policy) if policy else None
    method: str | Estimator | None = estimator
    if tolerance is not None:
        method = _with_tolerance(estimator or (terms and terms.estimator) or "auto", tolerance)
    # What a model prints must not end up in our JSON.
    with fedworth.show_progress(), redirect_stdout(sys.stderr):
        result = fedworth.value(
            run,
            **load_inputs(
                model, predict, test, label, evaluate, metric, **model_names(run, terms, columns, classes)
            ),
            policy=terms,
            game=game,
            estimator=method,
            baseline=baseline,
            budget=budget,
            precision=precision,
            seed=seed,
            rounds=rounds,
            device=device,
            cluster=cluster,
            allow_incomplete=allow_incomplete,
            class_axis=class_axis,  # type: ignore[arg-type]
            output=output,
            buffers=buffers,
            output_layer=output_layer,
            as_given=as_given,
            without_sites=without_site,
        )
    show_and_save(result, out, overwrite, json)


def show_and_save(result: fedworth.Result, out: Path | None, overwrite: bool, json: bool) -> None:
    from fedworth.cli.output import print_json, say
    from fedworth.cli.tables import result_document, show_result

    # Shown first, so that a failure to save loses nothing.
    if json:
        print_json(result_document(result))
    else:
        show_result(result)
    if out:
        result.save(out, overwrite=overwrite)
        if not json:
            say(f"Saved {out}.")


def load_inputs(
    model: str | None,
    predict: str | None,
    test: str | None,
    label: str | None,
    evaluate: str | None,
    metric: str | None,
    **names: Any,
) -> dict[str, Any]:
    """The model, test set and metric named on the command line, as keywords."""
    if label is not None and not test:
        raise FedworthError("--label needs a test set in a file. Give one with --test.")
    if sum(given is not None for given in (model, predict, evaluate)) > 1:
        raise FedworthError("Give only one of --model, --predict and --evaluate.")
    return {
        "model": factory(model)() if model else function(predict) if predict else None,
        "evaluate": function(evaluate) if evaluate else None,
        "test": load_test_set(test, label, **names) if test else None,
        "metric": metric_choice(metric),
    }


def _with_tolerance(estimator: str, tolerance: float) -> Estimator:
    from fedworth.estimators import AdjustedTmc, Tmc

    return choose("estimator with a tolerance", estimator, {"tmc": Tmc, "adjusted-tmc": AdjustedTmc})(
        tolerance
    )
