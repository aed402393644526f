"""A federation from a data set, a split and a model."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn

from fedworth.architectures import ARCHITECTURES
from fedworth.errors import FedworthError, choose, whole_number
from fedworth.files import PathLike
from fedworth.run.arithmetic import seeded
from fedworth.scoring.reading import read_examples
from fedworth.simulation.datasets import Data, load_data
from fedworth.simulation.federation import SPLIT, Federation
from fedworth.simulation.splits import deal, find_split
from fedworth.simulation.training import Training


def federate(
    data: PathLike | Data | tuple[Any, Any] = "mnist",
    split: str = "iid",
    clients: int = 5,
    model: str | nn.Module | Callable[[], nn.Module] = "perceptron",
    training: Training | None = None,
    *,
    rows: int | None = None,
    seed: int = 0,
    device: str | torch.device = "auto",
) -> Federation:
    """Deal a classification data set out to the clients `client-1`, `client-2`, ...

    Args:
        data: `mnist`, `digits`, a folder of IDX files, or your own (train, test).
        split: How the rows are dealt. docs/simulation.md lists the splits.
        clients: How many.
        model: A built-in name, a module, or a function that makes one, which is called under the seed.
        training: By default the paper's settings.
        rows: Keep only this many training rows, at random.
        seed: Fixes everything random.
        device: Where to train.

    Returns:
        A federation that can be recorded or retrained.

    Example:
        >>> federate("digits", "size-skew", clients=2, rows=400).sizes.tolist()
        [100, 300]
    """
    how = find_split(split)
    clients, seed = (
        whole_number("The number of clients", clients, least=1),
        whole_number("The seed", seed, least=0),
    )
    build = choose("built-in model", model, ARCHITECTURES) if isinstance(model, str) else None
    loaded = _as_data(data)

    rng = np.random.default_rng([SPLIT, seed])
    inputs, labels = loaded.train
    if rows is not None:
        if whole_number("`rows`", rows, least=1) > len(labels):
            raise FedworthError(f"`rows` is {rows:,}, but there are only {len(labels):,} training rows.")
        kept = rng.permutation(len(labels))[:rows]
        inputs, labels = inputs[kept], labels[kept]
    held = {f"client-{i + 1}": part for i, part in enumerate(deal(how, (inputs, labels), clients, rng))}

    with seeded(torch.device("cpu"), seed):
        if build:
            module = build(inputs.shape[1:], loaded.classes)
        else:
            module = model if isinstance(model, nn.Module | str) else model()  # type: ignore[assignment]
    return Federation(
        module,
        held,
        loaded.test,
        training,
        seed=seed,
        free_riders=[f"client-{clients}"] if how.last_rides_free else [],
        device=device,
        about={"split": split.lower(), "classes": loaded.classes}
        | ({"model": str(model).lower()} if build else {}),
    )


def _as_data(data: PathLike | Data | tuple[Any, Any]) -> Data:
    if isinstance(data, Data):
        return data
    if not isinstance(data, tuple | list):
        return load_data(data)
    if len(data) != 2:
        raise FedworthError("Your own data must be a pair (train, test).")
    parts = []
    for source, name in zip(data, ("training set", "test set"), strict=True):
        inputs, labels = read_examples(source, name, torch.float32)
        if labels.numel() != len(labels) or (labels != labels.long()).any() or labels.min() < 0:
            raise FedworthError(f"A split needs class numbers from 0 as labels, and the {name} has others.")
        parts.append((inputs, labels.long().flatten()))
    return Data(*parts)
