from fedworth.errors import FedworthError


def record() -> None:
    """Build a run from checkpoints that already exist."""
    raise FedworthError("This command is not written yet.")
