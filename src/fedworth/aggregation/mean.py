"""The weighted mean of clients' models."""

from collections.abc import Iterable

import torch
from torch import Tensor


def normalised(weights: Tensor) -> Tensor:
    """Weights [..., clients] that sum to 1, or are all 0 where no client has any."""
    total = weights.sum(-1, keepdim=True)
    return weights / torch.where(total > 0, total, 1)


def weighted_mean(tensors: Iterable[Tensor], weights: Iterable[float]) -> Tensor:
    """In float64, and one tensor at a time."""
    shares = normalised(torch.tensor(list(weights), dtype=torch.float64)).tolist()
    total: Tensor | None = None
    for tensor, share in zip(tensors, shares, strict=True):
        total = tensor.double() * share if total is None else total.add_(tensor, alpha=share)
    assert total is not None
    return total
