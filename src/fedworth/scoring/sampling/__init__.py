"""Estimating a model's score on the whole test set from its outputs on a few rows."""
