"""Progress bars on stderr. The library is silent unless the caller asks for them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

_bars: ContextVar[Progress | None] = ContextVar("bars", default=None)


@contextmanager
def show_progress() -> Iterator[None]:
    """Show a bar and the time left for each long step inside the `with` block.

    Example:
        >>> import fedworth
        >>> with fedworth.show_progress():
        ...     fedworth.shapley(lambda coalitions: coalitions.sum(axis=1), n=2).values
        {0: 1.0, 1: 1.0}
    """
    console = Console(stderr=True)
    bars = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeRemainingColumn(),
        console=console,
        transient=True,
        redirect_stdout=False,
        speed_estimate_period=600,
        disable=not (console.is_terminal or console.is_jupyter),
    )
    token = _bars.set(bars)
    try:
        with bars:
            yield
    finally:
        _bars.reset(token)


@contextmanager
def task(description: str, total: float) -> Iterator[Callable[[float], None]]:
    """A step of `total` units of work. Call what it yields with each amount done."""
    bars = _bars.get()
    if bars is None:
        yield lambda _: None
        return
    bar = bars.add_task(description, total=total)
    try:
        yield lambda amount: bars.advance(bar, amount)
    finally:
        bars.remove_task(bar)
