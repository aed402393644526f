"""Running a PyTorch module with many sets of weights."""
