"""The terms that a federation agrees before training. docs/paying.md describes each."""

from fedworth.policy.terms import VALUATION_TERMS, Policy, PolicyChoice, as_policy

__all__ = ["VALUATION_TERMS", "Policy", "PolicyChoice", "as_policy"]
