"""The weighted mean of clients' models."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor


class WeightedSums:
    """Running sums for several groups of clients, so that only one client's tensors are held at a time."""

    def __init__(self, like: Tensor) -> None:
        """`like` is [groups, numbers], of the type to add in."""
        self.sums = torch.zeros_like(like)
        self.totals = np.zeros((len(like), 1))  # NumPy indexes a few numbers much quicker

    def add(self, groups: Tensor, weight: float, vectors: Tensor) -> None:
        """One client, with a vector for each of the `groups` that hold it."""
        self.totals[groups.numpy()] += weight
        self.sums.index_add_(0, groups.to(vectors.device), vectors, alpha=weight)

    def means(self) -> Tensor:
        """[groups, numbers]; 0 for a group with no weight."""
        return _divided(self.sums, torch.from_numpy(self.totals).to(self.sums))


def normalised(weights: Tensor) -> Tensor:
    """Weights [..., clients] that sum to 1, or are all 0 where no client has any."""
    return _divided(weights, weights.sum(-1, keepdim=True))


def weighted_mean(tensors: Iterable[Tensor], weights: Iterable[float]) -> Tensor:
    """In float64, and one tensor at a time."""
    shares = normalised(torch.tensor(list(weights), dtype=torch.float64)).tolist()
    total: Tensor | None = None
    for tensor, share in zip(tensors, shares, strict=True):
        total = tensor.double() * share if total is None else total.add_(tensor, alpha=share)
    assert total is not None
    return total


def _divided(sums: Tensor, totals: Tensor) -> Tensor:
    return sums / torch.where(totals > 0, totals, 1)


def dominance(shares: Tensor, among_all: Tensor) -> Tensor:
    """1 for a client that is alone in its coalition, falling to 0 at its share among all clients."""
    return ((shares - among_all) / (1 - among_all).clamp_min(1e-300)).clamp(0, 1)
