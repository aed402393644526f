"""A run's updates as one matrix, and batches of models as rows of coefficients over it."""

from fedworth.updates.batch import Bounds, ModelBatch
from fedworth.updates.history import History
from fedworth.updates.matrix import UpdateMatrix
from fedworth.updates.roles import TensorRoles

__all__ = ["Bounds", "History", "ModelBatch", "TensorRoles", "UpdateMatrix"]
