"""Shapley values of any cooperative game."""

from fedworth.estimators.game import Coalitions, Floats, Game
from fedworth.estimators.solve import Plan, shapley

__all__ = ["Coalitions", "Floats", "Game", "Plan", "shapley"]
