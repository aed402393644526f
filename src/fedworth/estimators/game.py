"""A game: coalitions in, utilities out."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fedworth.clients import Client
from fedworth.errors import FedworthError, refusing
from fedworth.results import Provenance

Coalitions = NDArray[np.bool_]  # [coalitions, clients]
Floats = NDArray[np.float64]
Integers = NDArray[np.int64]
# For each coalition, a random number that says where its rows start, and how many they are.
Windows = Callable[[Coalitions], tuple[Integers, Integers]]
Utility = Callable[[Coalitions], ArrayLike]

_INHERITED = (
    "provenance",
    "batch",
    "bulk",
    "divisible",
    "reads_files",
    "cost",
    "folds",
    "classes",
    "sites",
    "rounds",
    "NOT_FINITE",
    "tolerates_non_finite",
)


@dataclass(frozen=True)
class GameSpec:
    """How another machine gets the same game."""

    build: Callable[[Path, str], Game]  # from a folder that holds copies of `files`, on a device
    files: tuple[Path, ...] = ()
    may_use_gpu: bool = False


class Game(ABC):
    """What each coalition of `clients` would have scored."""

    clients: tuple[Client, ...]
    provenance = Provenance()
    batch = 4096  # the most coalitions to ask for at once
    bulk = 1  # asked for this many at once, it scores each several times sooner than in a small batch
    divisible = True  # whether a batch may be scored in parts without changing a score
    reads_files = False  # while it scores
    cost = 0.0  # about how many arithmetic operations a coalition takes, if known
    folds = 0
    classes: tuple[int, ...] = ()
    sites: tuple[str, ...] = ()
    rounds: tuple[int, ...] = ()
    make_spec: Callable[[], GameSpec] | None = None  # for a game that cannot simply be pickled
    tolerates_non_finite = False  # if so, such a coalition takes the lowest finite score
    NOT_FINITE = "the function returned NaN or infinity"  # the cause to name for such a utility

    @abstractmethod
    def scores(self, coalitions: Coalitions) -> Floats:
        """One row per coalition: its utility, the same without each fold of the test set, and its parts.

        The parts are one for each of `classes`, then of `sites`, then of `rounds`. Estimators are
        linear in the utilities, so every column carries through to the values.
        """

    def sample_rows(self) -> int:
        """The rows of the test set, if a coalition can be scored on only some of them. Otherwise 0."""
        return 0

    def jump(self) -> float:
        """About the most that one of those rows moves a utility by turning. 0 if it moves smoothly."""
        return 0.0

    def sampled(self, windows: Windows) -> Game:
        """The same game, with each utility estimated from a window of the `sample_rows`."""
        raise NotImplementedError

    def inherit(self, game: Game) -> None:
        """Take on the traits of a game that this one wraps."""
        for name in _INHERITED:
            setattr(self, name, getattr(game, name))

    def identity(self) -> str | None:
        """A hash of all that the utilities depend on. With one, a long valuation can resume."""
        return None

    def spec(self) -> GameSpec:
        return self.make_spec() if self.make_spec else GameSpec(lambda folder, device: self)

    def __call__(self, coalitions: Coalitions) -> Floats:
        return self.scores(np.asarray(coalitions, bool))[:, 0]


class FunctionGame(Game):
    """A user's utility function, played by the clients 0..n-1."""

    def __init__(self, utility: Utility, n: int) -> None:
        self.clients = tuple(range(n))
        self._utility = utility

    def scores(self, coalitions: Coalitions) -> Floats:
        answer = self._utility(coalitions.copy())
        with refusing("The utility must return numbers", TypeError, ValueError):
            utilities = np.asarray(answer, float)
        if utilities.shape not in ((len(coalitions),), (len(coalitions), 1)):
            raise FedworthError(
                f"The utility must return one number per coalition: it was given {len(coalitions)} "
                f"and returned the shape {utilities.shape}."
            )
        return utilities.reshape(-1, 1)
