"""Many models in, scores out."""

from fedworth.scoring.base import Scorer
from fedworth.scoring.choice import choose_scorer
from fedworth.scoring.network import Network
from fedworth.scoring.test_set import TestSet

__all__ = ["Network", "Scorer", "TestSet", "choose_scorer"]
