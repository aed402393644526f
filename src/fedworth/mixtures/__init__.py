"""Many models, each held as a row of coefficients over a few shared vectors."""

from fedworth.mixtures.models import Bounds, Mixtures
from fedworth.mixtures.recorded import RecordedSpan
from fedworth.mixtures.span import Span

__all__ = ["Bounds", "Mixtures", "RecordedSpan", "Span"]
