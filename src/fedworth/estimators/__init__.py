"""Shapley values of any cooperative game."""

from fedworth.estimators.base import Estimator
from fedworth.estimators.game import Coalitions, Floats, Game, GameSpec
from fedworth.estimators.permutations import AdjustedTmc, Tmc
from fedworth.estimators.solve import ESTIMATORS, Plan, shapley

__all__ = [
    "ESTIMATORS",
    "AdjustedTmc",
    "Coalitions",
    "Estimator",
    "Floats",
    "Game",
    "GameSpec",
    "Plan",
    "Tmc",
    "shapley",
]
