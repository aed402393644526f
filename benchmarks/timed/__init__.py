"""The parts of speed.py. Each yields rows of: path, figure, small input, large input."""
