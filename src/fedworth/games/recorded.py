"""What all games over a run's updates share."""

from abc import abstractmethod
from dataclasses import replace

from torch import Tensor

from fedworth.games.model_game import ModelGame, Scorer
from fedworth.games.server_replay import ServerReplay
from fedworth.updates import History, ModelBatch

_COEFFICIENTS = 2**23  # held at once
_BATCH_COST = 4e12
_BULK = 1024  # enough models to spread the work that a scorer shares between them


class RecordedGame(ModelGame):
    """A game that builds each coalition's model from the recorded updates."""

    models_per_coalition = 1

    def __init__(self, history: History, scorer: Scorer) -> None:
        run = history.run
        super().__init__(scorer, run.fingerprint)
        self.history, self.clients, self.matrix = history, history.clients, history.matrix
        self.divisible, self.reads_files = not scorer.shares_work, history.reads_files
        self.servers = None if run.server.is_plain else ServerReplay(run, history.rounds, self.matrix)
        notes = (*self.prepare(), *self.provenance.notes)
        self.provenance = self.provenance.model_copy(update={"run": run.fingerprint, "notes": notes})
        self.cost = scorer.cost() * self.models_per_coalition
        numbers = self.matrix.parameters if self.servers else self.matrix.rows
        # A batch is what an interruption can lose.
        affordable = min(_COEFFICIENTS // max(1, numbers), int(_BATCH_COST / max(1, self.cost)))
        self.batch = min(scorer.batch, max(12, affordable))
        self.bulk = 1 if self.divisible or self.servers else min(self.batch, _BULK)

    @abstractmethod
    def prepare(self) -> list[str]:
        """Do the work that all coalitions share. Return what the reader of a result should know."""

    def displaced(self, displacements: Tensor, buffers: ModelBatch | None) -> ModelBatch:
        """The models at the initial one plus each row of `displacements`, [models, parameters]."""
        assert self.servers
        models = ModelBatch.displaced(self.servers.vectors[0], displacements, self.matrix.shapes)
        return replace(models, overrides=buffers)
