"""Checking a result, and the statements made from it. Only rescoring imports torch."""

from fedworth.verification.checks import Verification, verify

__all__ = ["Verification", "verify"]
