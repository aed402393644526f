"""What an estimator is."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from fedworth.estimators.game import Floats
from fedworth.estimators.utility_cache import UtilityCache

Z_95 = 1.959964
# The one generator whose stream NumPy has promised never to change: saved results depend on it.
Random = np.random.RandomState


@dataclass(frozen=True)
class ShapleyEstimate:
    values: Floats  # [clients, the game's columns]
    margins: Floats | None = None  # half of each value's 95% interval from sampling
    permutations: int | None = None
    shortfall: str | None = None  # why it stopped before it was done


@dataclass(frozen=True)
class Estimator(ABC):
    """A method and its settings, which are its fields."""

    name: ClassVar[str]
    most_clients: ClassVar[int] = 5000
    takes_precision: ClassVar[bool] = False

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> Self:
        """The estimator that made a saved result, in whichever release."""
        return cls(**settings)

    @abstractmethod
    def least_budget(self, n: int) -> int:
        """The fewest coalitions that give values and intervals."""

    @abstractmethod
    def estimate(
        self, cache: UtilityCache, random: Random, budget: int | None, precision: float | None
    ) -> ShapleyEstimate:
        pass


def pot_noise(values: Floats, margins: Floats) -> float:
    """95% sure that errors with these margins move no more of a pot than this.

    Money that moves is counted once, so it is half the sum of the errors' sizes.
    """
    errors, pot = margins / Z_95, values.clip(0).sum()
    mean, variance = np.sqrt(2 / np.pi) * errors.sum(), (1 - 2 / np.pi) * np.square(errors).sum()
    return min(1.0, float((mean + 1.645 * np.sqrt(variance)) / (2 * pot))) if pot > 0 else float(errors.any())
