"""Federations trained on one machine, where the clients' data is at hand."""

from fedworth.simulation.datasets import Data, load_data
from fedworth.simulation.federation import Federation
from fedworth.simulation.retraining import Pooled, Retrain
from fedworth.simulation.setup import federate
from fedworth.simulation.training import Training

__all__ = ["Data", "Federation", "Pooled", "Retrain", "Training", "federate", "load_data"]
