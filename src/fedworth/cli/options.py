"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

RunFolder = Annotated[Path, Argument(metavar="RUN", help="The run's folder.")]
Columns = Annotated[
    str | None, Option(help="A table's columns that are the model's inputs, in order: age,dose.")
]
Classes = Annotated[str | None, Option(help="The labels, in the order of the model's outputs: well,ill.")]
Json = Annotated[bool, Option("--json", help="Print JSON in place of tables.")]
Seed = Annotated[int, Option(help="Fixes everything random.")]
Device = Annotated[str, Option(help="auto, cpu, cuda or cuda:N.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace the output if it exists.")]
