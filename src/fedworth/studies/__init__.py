"""The experiments behind `fedworth reproduce`."""
