"""Models in, scores out: through a PyTorch module, a `predict` function or an `evaluate` function."""
