"""How strongly a run's updates respond to the model that they start from, and what replay makes of that."""

from collections.abc import Iterable

import torch
from torch import Tensor

from fedworth.updates.matrix import squared_lengths
from fedworth.updates.rounds import RoundIndex, sent_rows, travelled

LEAST_LOCALITY = 0.1
_STIFFNESS, _LEAST_PULL, _MOST_PULL = 6, 0.3, 0.75
_QUICK_RESPONSE, _PULL_ALONE = 0.5, 0.5


def measure_response(
    rounds: list[RoundIndex], blocks: Iterable[Tensor], clients: int
) -> tuple[float, Tensor]:
    """r: how much updates changed for each unit that the global model moved. For the run, and each client.

    Updates a quarter of the run apart are compared: between neighbours, minibatch noise dominates.
    `blocks` stand for the matrix's rows, some columns at a time.
    """
    pairs = []
    for client, rows in sent_rows(rounds).items():
        sent, lag = list(rows.items()), max(1, len(rows) // 4)
        pairs += [(client, *earlier, *later) for earlier, later in zip(sent, sent[lag:], strict=False)]
    owners, began, first, ended, second = torch.tensor(pairs, dtype=torch.int64).view(-1, 5).T
    changes, moves = torch.zeros(2, len(pairs), dtype=torch.float64)
    for vectors in blocks:
        globals_ = travelled(rounds, vectors)
        changes += squared_lengths(vectors[second] - vectors[first])
        moves += squared_lengths(globals_[ended] - globals_[began])
    moved = (moves > 0) & (changes > 0)
    owners, responses = owners[moved], (changes.sqrt() / moves.sqrt())[moved]
    overall = float(responses.median()) if len(responses) else 1
    own = torch.full([clients], overall, dtype=torch.float64)
    for client in owners.unique().tolist():
        own[client] = responses[owners == client].median()
    return overall, own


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
