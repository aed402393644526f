"""A Flower app that records itself."""
