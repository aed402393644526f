"""Three kinds of federation, each from solo runs to payouts."""
