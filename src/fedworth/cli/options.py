"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

RunFolder = Annotated[Path, Argument(metavar="RUN", help="The run's folder.")]
Json = Annotated[bool, Option("--json", help="Print JSON in place of tables.")]
Seed = Annotated[int, Option(help="Fixes everything random.")]
Device = Annotated[str, Option(help="auto, cpu, cuda or cuda:N.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace the output if it exists.")]
