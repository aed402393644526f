"""How strongly a run's updates respond to the model that they start from, and what replay makes of that."""

import torch
from torch import Tensor

from fedworth.updates.rounds import RoundIndex, sent_rows, travelled

LEAST_LOCALITY = 0.1
_STIFFNESS, _LEAST_PULL, _MOST_PULL = 6, 0.3, 0.75
_QUICK_RESPONSE, _PULL_ALONE = 0.5, 0.5


def measure_response(rounds: list[RoundIndex], vectors: Tensor, clients: int) -> tuple[float, Tensor]:
    """r: how much updates changed for each unit that the global model moved. For the run, and each client.

    Updates a quarter of the run apart are compared: between neighbours, minibatch noise dominates.
    """
    globals_, responses = travelled(rounds, vectors), {}
    for client, rows in sent_rows(rounds).items():
        if lag := min(max(1, len(rows) // 4), len(rows) - 1):
            updates, models = vectors[list(rows.values())], globals_[list(rows)]
            changes, moves = ((ends[lag:] - ends[:-lag]).norm(dim=1) for ends in (updates, models))
            if (moved := (moves > 0) & (changes > 0)).any():
                responses[client] = (changes / moves)[moved]
    overall = float(torch.cat(list(responses.values())).median()) if responses else 1
    own = [float(responses[client].median()) if client in responses else overall for client in range(clients)]
    return overall, torch.tensor(own, dtype=torch.float64)


def pull_for(response: float) -> float:
    """κ: how much of a displacement one round of local training undoes."""
    return min(max(_STIFFNESS * response, _LEAST_PULL), _MOST_PULL)


def locality_for(response: float) -> float:
    """μ: the price of leaning on a distant anchor. Updates that change quickly say little from afar."""
    return max((response / _QUICK_RESPONSE) ** 2, LEAST_LOCALITY)


def pull_alone_for(response: float, own: Tensor) -> Tensor | None:
    """The part of κ that each client gets alone, if that is not all of it.

    Updates that change quickly are largely noise, and a full pull would flatter a client who is alone.
    """
    # Phased in, so that no value jumps with a small change in the response.
    strength = min(1, locality_for(response) - 1)
    return 1 - strength * (1 - _PULL_ALONE * (own / response).clamp(max=1)) if strength > 0 else None
