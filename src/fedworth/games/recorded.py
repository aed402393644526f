"""What all games over a recorded run share."""

from abc import abstractmethod
from functools import cached_property

import torch
from torch import Tensor

from fedworth.errors import FedworthError
from fedworth.games.model_game import ModelGame, Scorer
from fedworth.games.server_replay import ServerReplay
from fedworth.games.solo import SoloRuns
from fedworth.run import Run
from fedworth.updates import History

_COEFFICIENTS = 2**23  # held at once
_BATCH_COST = 4e12
_BULK = 1024  # enough models to spread the work that a scorer shares between them


class RecordedGame(ModelGame):
    """Everyone together is the run's own final model. A game predicts the other coalitions."""

    tolerates_non_finite = True
    models_per_coalition = 1

    def __init__(self, history: History, scorer: Scorer, baseline: str | float) -> None:
        run = history.run
        self.check(run)
        weights = [sum(own.values()) for own in run.weights_by_client().values()]
        super().__init__(scorer, run.fingerprint, baseline, torch.tensor(weights, dtype=torch.float64))
        self.history, self.clients, self.matrix = history, history.clients, history.matrix
        self.everyone = scorer.ends[1]
        self.divisible, self.reads_files = not scorer.shares_work, history.reads_files or bool(run.solos)
        notes = (*self.prepare(), *self.provenance.notes)
        self.provenance = self.provenance.model_copy(update={"run": run.fingerprint, "notes": notes})
        self.cost = scorer.cost() * self.models_per_coalition
        self.batch = self.batch_for(self.cost)
        self.bulk = 1 if self.divisible or not run.server.is_plain else min(self.batch, _BULK)

    @classmethod
    def check(cls, run: Run) -> None:
        """Refuse a run that lacks what the game needs."""
        if reason := run.why_not_replayable:
            cure = "Use the game blend." if run.solos else "It can be valued from solo runs, but holds none."
            raise FedworthError(
                f"The run {run.path} cannot be replayed: {reason}. {cure}"
                + " Add them with Recorder.add_solo." * (not run.solos)
            )

    @abstractmethod
    def prepare(self) -> list[str]:
        """Do the work that all coalitions share. Return what the reader of a result should know."""

    @abstractmethod
    def predict(self, coalitions: Tensor) -> Tensor:
        """The scores of coalitions that are neither nobody nor everyone."""

    def utilities(self, coalitions: Tensor) -> Tensor:
        scores = self.everyone.repeat(len(coalitions), 1)
        if (partial := ~coalitions[:, self.weights > 0].all(1)).any():
            scores[partial] = self.predict(coalitions[partial])
        return scores

    def batch_for(self, cost: float) -> int:
        """How many coalitions of that cost to ask for at once. A batch is what an interruption can lose."""
        numbers = self.matrix.rows if self.history.run.server.is_plain else self.matrix.parameters
        affordable = min(_COEFFICIENTS // max(1, numbers), int(_BATCH_COST / max(1, cost)))
        return min(self.scorer.batch, max(12, affordable))

    @cached_property
    def solos(self) -> SoloRuns | None:
        solos = SoloRuns(self.history, self, self.weights)
        return solos if solos.measured.any() else None

    @cached_property
    def servers(self) -> ServerReplay | None:
        return None if self.history.run.server.is_plain else ServerReplay(self.history)
