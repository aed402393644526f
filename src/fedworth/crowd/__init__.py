"""Crowd-FL (Pandey et al.): what to ask of devices, what to offer them, and training with those who accept.

θ is a device's relative accuracy on its local problem: 0 is exact, and 1 is no work at all.
"""

from fedworth.crowd.market import Market, read_market
from fedworth.crowd.pilot import Forecast, Pilot
from fedworth.crowd.planning import Plan, Step, lowest_rate, plan
from fedworth.crowd.threshold import (
    Threshold,
    optimal_accuracy,
    participation,
    rounds_constant,
    rounds_needed,
)
from fedworth.crowd.training import Fit, Round, train
from fedworth.crowd.wording import describe_plan
from fedworth.crowd.worth import DataWorth, Server

__all__ = [
    "DataWorth",
    "Fit",
    "Forecast",
    "Market",
    "Pilot",
    "Plan",
    "Round",
    "Server",
    "Step",
    "Threshold",
    "describe_plan",
    "lowest_rate",
    "optimal_accuracy",
    "participation",
    "plan",
    "read_market",
    "rounds_constant",
    "rounds_needed",
    "train",
]
