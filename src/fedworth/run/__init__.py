"""A recorded federated training run. docs/run-format.md describes the folder."""

from fedworth.run.reader import Round, Run
from fedworth.run.recorder import Recorder

__all__ = ["Recorder", "Round", "Run"]
