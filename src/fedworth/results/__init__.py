"""What a valuation found."""

from fedworth.results.parts import Attendance, Estimate, Member, Provenance, Sign
from fedworth.results.result import Result

__all__ = ["Attendance", "Estimate", "Member", "Provenance", "Result", "Sign"]
