"""Options that several of the crowd commands share."""

from pathlib import Path
from typing import Annotated

from typer import Option

Epsilon = Annotated[float, Option(help="The global accuracy to reach.")]
Constant = Annotated[float, Option(help="The constant in rounds = constant * ln(1/epsilon) / (1 - theta).")]
MaxRounds = Annotated[int | None, Option(help="Ask for a theta that needs no more rounds than this.")]
Plot = Annotated[Path | None, Option(help="Draw the server's utility in this .png, .svg or .pdf file.")]
