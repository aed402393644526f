"""Perceptrons compiled with Numba. Importing this takes a moment, so it is done only when it pays."""
