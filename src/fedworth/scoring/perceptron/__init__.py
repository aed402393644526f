"""A quicker scorer for modules that compute a perceptron."""
