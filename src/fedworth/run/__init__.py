"""A recorded federated training run. docs/run-format.md describes the folder."""

from fedworth.run.reader import Round, Run
from fedworth.run.recorder import Recorder
from fedworth.run.solos import Solo

__all__ = ["Recorder", "Round", "Run", "Solo"]
