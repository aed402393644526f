from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import fedworth
from fedworth.cli.inspect import report
from fedworth.cli.loading import factory
from fedworth.cli.options import Classes, Columns, Json, RunFolder
from fedworth.errors import FedworthError

_SERVERS = (
    "fedavg, fedavgm, fedadam, fedyogi or fedadagrad, with any settings: fedavgm,momentum=0.9. "
    "Any other rule is other."
)


def record(
    listing: Annotated[
        Path, Argument(metavar="LISTING", help="A CSV or spreadsheet of round, client, weight and file.")
    ],
    run: RunFolder,
    initial: Annotated[Path | None, Option(help="The model before the first round, if not listed.")] = None,
    model: Annotated[
        str | None, Option(help="file.py:factory, to name arrays that are only numbered.")
    ] = None,
    differences: Annotated[
        bool, Option("--differences", help="The clients' files hold updates. Solo runs stay whole models.")
    ] = False,
    server: Annotated[str, Option(help=_SERVERS)] = "fedavg",
    policy: Annotated[str | None, Option(help="The policy agreed before training, or its hash.")] = None,
    columns: Columns = None,
    classes: Classes = None,
    json: Json = False,
) -> None:
    """Build a run from checkpoints that already exist.

    They may be PyTorch, safetensors or NumPy files, or folders that Transformers saved, and are found
    from the listing's folder. A row for the
    client "global", with no weight, is the server's model after that round. The one in the round
    before the clients' first is the initial model.

    A row whose round is "solo" is what that client made by training alone, from the initial model, for as
    many rounds as it took part in; "solo 4" is after 4. Leave the clients' files blank in a round where
    the server saw only their sum.
    """
    from torch import nn

    from fedworth.integrations import checkpoints

    module = factory(model)() if model else None
    if model and not isinstance(module, nn.Module):
        raise FedworthError(f"{model} must return a torch.nn.Module, not this {type(module).__name__}.")
    with fedworth.show_progress():
        recorded = checkpoints.record(
            listing,
            run,
            initial=initial,
            keys=module,
            differences=differences,
            server=server,
            policy=policy,
            columns=columns,
            classes=classes,
        )
    report(recorded, json)
