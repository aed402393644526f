"""What the benchmarks share."""

import argparse
import multiprocessing
import resource
import sys
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np


def arguments(description: str | None, *parts: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", help="a folder of MNIST's IDX files, or 'mnist' to download them")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--device", default="cpu")
    return parser.parse_args()


def seconds(work: Callable[[], object], repeats: int = 1) -> float:
    """The best of `repeats`."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


def in_fresh_process(work: Callable[..., Any], *inputs: Any) -> tuple[Any, float]:
    """What `work` returns, and the most memory that its process held, in GB."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(_with_peak, work, *inputs).result()


def _with_peak(work: Callable[..., Any], *inputs: Any) -> tuple[Any, float]:
    returned = work(*inputs)
    return returned, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
        1e9 if sys.platform == "darwin" else 1e9 / 1024
    )


def misplaced(values: Iterable[float], truth: Iterable[float]) -> float:
    """The part of a pot that goes to the wrong members. Negative values are paid nothing."""
    paid, due = (np.clip(list(each), 0, None) for each in (values, truth))
    return abs(paid / paid.sum() - due / due.sum()).sum() / 2
