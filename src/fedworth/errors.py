"""Refusals."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from numbers import Integral


class FedworthError(Exception):
    """A refusal. Its message names the cause and the cure."""


def as_typed(name: object) -> str:
    """`Log_Loss` and `log loss` both mean `log-loss`."""
    return "-".join(str(name).lower().replace("_", " ").split())


def choose[T](kind: str, name: str, options: Mapping[str, T]) -> T:
    """Look an option up by the name that a user typed."""
    if as_typed(name) not in options:
        raise FedworthError(f"There is no {kind} {name!r}. Choose from: {', '.join(options)}.")
    return options[as_typed(name)]


def whole_number(what: str, number: object, least: int) -> int:
    if isinstance(number, bool) or not isinstance(number, Integral) or int(number) < least:
        raise FedworthError(f"{what} must be a whole number of at least {least}, not {number!r}.")
    return int(number)


@contextmanager
def refusing(problem: str, *causes: type[BaseException]) -> Iterator[None]:
    """Turn another library's exceptions into a one-line refusal that starts with `problem`."""
    try:
        yield
    except FedworthError:
        raise
    except causes as error:
        detail = " ".join(str(error).split()) or type(error).__name__
        raise FedworthError(f"{problem}: {detail}") from error
