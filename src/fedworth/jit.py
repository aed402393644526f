"""Compiling with Numba."""

from collections.abc import Callable
from typing import Any

import numba


def compiler(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """`numba.njit`, which keeps its machine code on the disk if there is anywhere to write it."""

    def compile_(function: Callable[..., Any]) -> Any:
        try:
            return numba.njit(cache=True, **options)(function)
        except RuntimeError:  # both the install and the home folder are read-only
            return numba.njit(**options)(function)

    return compile_
