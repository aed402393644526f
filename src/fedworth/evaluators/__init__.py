"""Many models in, scores out."""

from fedworth.evaluators.base import Evaluator
from fedworth.evaluators.choice import choose_evaluator
from fedworth.evaluators.network import Network
from fedworth.evaluators.test_set import TestSet

__all__ = ["Evaluator", "Network", "TestSet", "choose_evaluator"]
