"""What a valuation found."""

from fedworth.results.parts import Attendance, Estimate, Member, Provenance
from fedworth.results.result import Result
from fedworth.results.signs import Sign

__all__ = ["Attendance", "Estimate", "Member", "Provenance", "Result", "Sign"]
