"""Replay, corrected by what the members really reached alone."""

from collections.abc import Callable

import torch
from torch import Tensor

from fedworth.games.blend import blend
from fedworth.games.solo import SoloRuns

_POWER = 1.5
_DISTRUST = 3  # surprises of a third of the gain leave it all to the blend


class SoloCorrection:
    """A member's surprise is its score alone, less what replay gives it `alone`."""

    def __init__(self, solos: SoloRuns, alone: Tensor, nobody: Tensor, everyone: Tensor) -> None:
        self._solos, self._everyone = solos, everyone
        self._surprises = (solos.scores - alone).nan_to_num(0)
        self._best = max(everyone[0], solos.scores[:, 0].max())
        off, gain = self._surprises[solos.usable, 0].square().mean().sqrt(), everyone[0] - nobody[0]
        self.blend_part = min(1.0, float(_DISTRUST * off / gain)) if gain > 0 and off.isfinite() else 1.0

    def scores(self, coalitions: Tensor, replay: Callable[[Tensor], Tensor]) -> Tensor:
        blended = blend(self._solos, self._everyone, coalitions)
        several = coalitions.sum(1) > 1
        if self.blend_part < 1 and several.any():
            corrected = self._corrected(coalitions[several], replay(coalitions[several]))
            blended[several] = corrected.lerp(blended[several], self.blend_part)
        return blended

    def _corrected(self, coalitions: Tensor, replayed: Tensor) -> Tensor:
        correction = self._solos.dominance(coalitions) ** _POWER @ self._surprises
        # Otherwise a member could wreck its own replay to enlarge its surprise.
        room = (self._best - replayed[:, :1]).clamp_min(0)
        return replayed + correction * torch.where(correction[:, :1] > room, room / correction[:, :1], 1)
