"""Splitting a pot of money by value."""

from fedworth.payouts.paying import pay
from fedworth.payouts.payout import Payout

__all__ = ["Payout", "pay"]
