"""The terms of a valuation, from a policy and from the caller."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fedworth.errors import FedworthError
from fedworth.policy.terms import Policy, as_baseline, spelled_out


@dataclass(frozen=True)
class Terms:
    game: str = "auto"
    estimator: Any = "auto"
    metric: Any = None
    baseline: str | float = "auto"
    budget: int | None = None
    precision: float | None = None
    seed: int = 0


def settled_terms(policy: Policy, asked: Mapping[str, Any], function_name: str, evaluates: bool) -> Terms:
    """Each term from the policy, or else from the caller. They may not disagree.

    `function_name` is that of the caller's metric or, if it `evaluates`, of that function.
    """
    terms: dict[str, Any] = {}
    for term, wish in asked.items():
        agreed = getattr(policy, term)
        wish = as_baseline(wish) if term == "baseline" and wish is not None else wish
        name = "a function" if callable(wish) else getattr(wish, "name", wish)
        if term == "metric" and ":" in (agreed or ""):
            # Opening a policy never runs code, so the function itself comes from the caller.
            if not callable(wish) and not evaluates:
                raise FedworthError(
                    f"The policy's metric is a function. Pass it as `metric`, or with --metric {agreed}."
                )
            agreed, name = policy.metric_name, function_name
        if None not in (agreed, name) and spelled_out(name) != spelled_out(agreed):
            raise FedworthError(
                f"The policy's {term} is {agreed}, not {name}. Leave the {term} out, or change the policy."
            )
        if (choice := agreed if wish is None else wish) is not None:
            terms[term] = spelled_out(choice) if term == "metric" and isinstance(wish, str) else choice
    return Terms(**terms)
