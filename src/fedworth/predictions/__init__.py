"""Valuing without a run, from what each member's own model and the joint one predict."""
