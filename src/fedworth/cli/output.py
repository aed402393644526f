"""Printing. Users' text is never read as markup or as terminal commands."""

import json
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from fedworth.text import legible


def say(*lines: str) -> None:
    for line in lines:
        Console(soft_wrap=True).print(Text(legible(line)))


def print_json(document: object) -> None:
    print(json.dumps(document, indent=2))


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]], text_columns: int = 1) -> None:
    """The first `text_columns` are set left and may wrap. The rest are figures, and are never cut."""
    cells = [[Text(legible(cell)) for cell in row] for row in rows]
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for place, header in enumerate(headers):
        is_text = place < text_columns
        table.add_column(
            Text(header), justify="left" if is_text else "right", overflow="fold", no_wrap=not is_text
        )
    for row in cells:
        table.add_row(*row)
    widths = [
        max([len(header), *(row[place].cell_len for row in cells)]) + 3
        for place, header in enumerate(headers)
    ]
    console = Console()
    narrowest = sum(min(width, 16) for width in widths[:text_columns]) + sum(widths[text_columns:])
    console.width = max(console.width, narrowest if console.is_terminal else sum(widths))
    console.print()
    console.print(table)
    console.print()
