"""Figures and names as text. The terminal, the pages and `verify` share these."""

from decimal import Decimal

from fedworth.errors import FedworthError
from fedworth.policy import Policy
from fedworth.results import Result

SIGNS = {
    "no-update": "No real update",
    "unproven": "Training not shown",
    "echo": "Echo",
    "copy": "Copy",
    "solo-missing": "Solo run missing",
    "solo-late": "Solo run late",
    "solo-copy": "Solo run borrowed",
    "weight-jump": "Weight jump",
    "weight-outlier": "Weight out of line",
    "non-finite": "Score not finite",
    "site-bias": "Site favours its owner",
}


def money(amount: Decimal) -> str:
    return f"{amount:,f}"


def progress(result: Result) -> str:
    rows = f" on {result.test_rows:,} test rows" if result.test_rows else ""
    return f"{result.progress[0].upper()}{result.progress[1:]}{rows}."


def why_no_shares(result: Result) -> str | None:
    try:
        result.check_gain()
    except FedworthError as refusal:
        return str(refusal)
    return None


def rule(policy: Policy) -> str:
    """How the policy splits a pot."""

    def limit(text: str) -> str:
        return (
            f"{text} of the pot" if "%" in text else f"{money(Decimal(text))} {policy.currency or ''}".strip()
        )

    sentences = [
        "The pot is split in proportion to value."
        if policy.equal_part == "0%"
        else f"{policy.equal_part} of the pot is shared equally, and the rest in proportion to value.",
        f"Nobody gets less than {limit(policy.floor)}, unless excluded." * (policy.floor != "0%"),
        f"Nobody gets more than {limit(policy.cap)}." * (policy.cap != "100%"),
        "A negative value counts as zero." * (policy.negative == "zero"),
        "If a value is negative, all are raised until the lowest is zero." * (policy.negative == "shift"),
    ]
    return " ".join(filter(None, sentences))
