"""Predictions that are another model's."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedworth.clients import Client
from fedworth.results import Sign

_ROUNDING = 2e-3  # of the outputs' spread: about what saving three decimals of a probability does
_SAMPLE = 2**14  # numbers


def copied_predictions(weights: Mapping[Client, float], outputs: Sequence[NDArray[Any]]) -> Iterator[Sign]:
    """`outputs` are each client's, and last the joint model's."""
    counted = {place: client for place, (client, weight) in enumerate(weights.items()) if weight}
    stride = 1 + outputs[0].size // _SAMPLE
    samples = np.stack([each[::stride].reshape(len(each[::stride]), -1) for each in outputs])
    for place, client in counted.items() if len(counted) > 1 else ():
        own = samples[place]
        # Honest models can agree on plain classes, or on a constant.
        if np.isin(own, (0, 1)).all() or not (spread := own.var(0).mean()):
            continue
        same = np.square(samples - own).mean((1, 2)) <= _ROUNDING**2 * spread
        if same[-1]:
            evidence = "gave the joint model's predictions as those of its own model."
            yield Sign(client=client, kind="solo-copy", evidence=evidence)
        elif others := [other for at, other in counted.items() if same[at] and at != place]:
            evidence = "gave the same predictions as another member."
            yield Sign(client=client, kind="copy", evidence=evidence, other=others[0])
