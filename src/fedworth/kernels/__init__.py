"""Compiled loops. Importing one takes a moment, so it is done only when it pays."""
