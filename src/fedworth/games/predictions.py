"""Blend without a run: the scorer looks each model's outputs up."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from fedworth.clients import Client
from fedworth.errors import FedworthError
from fedworth.games.blend import Blend, blend
from fedworth.games.model_game import ModelGame, Scorer
from fedworth.games.solo import Solos
from fedworth.run.states import State

PLACE = "place"  # a model's only tensor: the place of its member


class PredictionsBlend(ModelGame):
    """Both of the scorer's ends are the joint model, since there is no initial one."""

    name, revision = Blend.name, Blend.revision
    tolerates_non_finite = True

    def __init__(
        self,
        scorer: Scorer,
        source: str,
        baseline: str | float,
        weights: Mapping[Client, float],
        constant: Sequence[bool],
    ) -> None:
        """`constant` marks the members who predict the same for every row."""
        chance = scorer.chance()
        if baseline == "initial" or (chance is None and isinstance(baseline, str)):
            why = "there is no initial model" if chance is not None else "its metric scores no constant"
            raise FedworthError(
                f"The baseline `{baseline}` does not fit these predictions: {why}. Give the score that the "
                "gain counts from as a number" + ", or use the baseline `chance`." * (chance is not None)
            )
        if chance is not None:
            scorer.ends[0] = chance
        super().__init__(scorer, source, baseline, torch.tensor([*weights.values()], dtype=torch.float64))
        self.clients, self.everyone = tuple(weights), scorer.ends[1]
        self.provenance = self.provenance.model_copy(update={"run": source, "initial": None})
        self.solos = _LookedUp(self, torch.tensor(constant))

    def utilities(self, coalitions: Tensor) -> Tensor:
        is_everyone = coalitions[:, self.weights > 0].all(1, keepdim=True)
        return self.everyone.where(is_everyone, blend(self.solos, self.everyone, coalitions))


class _LookedUp(Solos):
    def __init__(self, game: ModelGame, constant: Tensor) -> None:
        super().__init__(game, game.weights, game.weights > 0)
        self.untrained = constant

    def _model(self, place: int) -> State:
        return {PLACE: torch.tensor([float(place)])}
