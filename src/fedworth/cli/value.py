from pathlib import Path
from typing import Annotated

from typer import Option

import fedworth
from fedworth.cli.loading import factory
from fedworth.cli.options import Device, Json, Overwrite, RunFolder, Seed


def value(
    run: RunFolder,
    model: Annotated[str | None, Option(help="package.module:factory or file.py:factory.")] = None,
    test: Annotated[
        str | None, Option(help="A factory of (inputs, labels), a Dataset or a DataLoader.")
    ] = None,
    game: Annotated[str, Option(help="replay or or.")] = "replay",
    estimator: Annotated[str, Option(help="auto or exact.")] = "auto",
    metric: Annotated[str, Option(help="accuracy.")] = "accuracy",
    budget: Annotated[int | None, Option(help="The most coalitions to score.")] = None,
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
            estimator=estimator,
            metric=metric,
            budget=budget,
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
