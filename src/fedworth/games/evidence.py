"""Whether a client's updates show training."""

import torch
from torch import Tensor

from fedworth.games.history import Turn


def shows_training(turns: list[Turn], vectors: Tensor, globals_: Tensor, clients: int, parameters: int) -> Tensor:
    owners = torch.cat([turn.clients for turn in turns])
    parts = []
    for turn, model in zip(turns, globals_ + vectors[0]):
        updates = vectors[turn.updates]
        axis = torch.nn.functional.normalize(model, dim=0)
        rest = updates - torch.outer(updates @ axis, axis)
        ok = rest.norm(dim=1, keepdim=True) > 1e-3 * updates.norm(dim=1, keepdim=True) + 1e-6 * model.norm()
        parts.append(torch.nn.functional.normalize(rest, dim=1) * ok)
    units = torch.cat(parts)
    best = ((units @ units.T).abs() * (owners[:, None] != owners)).amax(1)
    return torch.zeros(clients).double().scatter_reduce(0, owners, best, "amax") > min(6 / max(parameters,1)**0.5, 0.1)
