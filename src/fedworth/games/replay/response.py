"""How strongly a run's updates respond to the model that they start from, and what replay makes of that."""

import torch
from torch import Tensor

from fedworth.updates.rounds import RoundIndex, sent_rows, travelled

LEAST_LOCALITY = 0.1
_STIFFNESS, _LEAST_PULL, _MOST_PULL = 6, 0.3, 0.75


def measure_response(rounds: list[RoundIndex], vectors: Tensor) -> float:
    """r: how much clients' updates changed for each unit that the global model moved.

    Updates a quarter of the run apart are compared: between neighbours, minibatch noise dominates.
    """
    globals_, responses = travelled(rounds, vectors), [torch.zeros(0)]
    for rows in sent_rows(rounds).values():
        if lag := min(max(1, len(rows) // 4), len(rows) - 1):
            updates, models = vectors[list(rows.values())], globals_[list(rows)]
            changes, moves = ((ends[lag:] - ends[:-lag]).norm(dim=1) for ends in (updates, models))
            responses.append((changes / moves)[(moves > 0) & (changes > 0)])
    found = torch.cat(responses)
    return float(found.median()) if len(found) else 1


def pull_for(response: float) -> float:
    """κ: how much of a displacement one round of local training undoes."""
    return min(max(_STIFFNESS * response, _LEAST_PULL), _MOST_PULL)


def locality_for(response: float) -> float:
    """μ: the price of leaning on a distant anchor. Updates that change quickly say little from afar."""
    return max((2 * response) ** 2, LEAST_LOCALITY)
