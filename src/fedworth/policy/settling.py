"""The terms of a valuation, from a policy and from the caller."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, is_dataclass
from typing import Any

from fedworth.errors import FedworthError
from fedworth.policy.terms import (
    DEFAULT_PRECISION,
    DEFAULT_SETTINGS,
    DEFAULTS,
    Policy,
    as_baseline,
    spelled_out,
)

AUTOMATIC = ("replay", "blend", "exact", "sampled-rows", "surrogate")  # what `auto` chooses from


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


def check_defaults(policy: Policy, terms: Terms) -> None:
    """Refuse the caller's choice of a term that the policy leaves at its default."""
    used = {term: getattr(terms, term) for term in (*DEFAULTS, "budget", "precision")}
    used |= {term: spelled_out(getattr(used[term], "name", used[term])) for term in ("game", "estimator")}
    # Whether these are what `auto` picks shows only once the game is made.
    used |= {term: "auto" for term in ("game", "estimator") if used[term] in AUTOMATIC}
    settings = asdict(terms.estimator) if is_dataclass(terms.estimator) else {}  # type: ignore[arg-type]
    refuse_choices(departures(policy, used, settings))


def departures(policy: Policy, used: Mapping[str, Any], settings: Mapping[str, Any]) -> list[str]:
    """The lines that the policy would need, to allow what was `used` of the terms that it leaves out."""
    usual = DEFAULTS | {"precision": None if used.get("budget") else DEFAULT_PRECISION}
    lines = [
        f"{term} = {json.dumps(choice, default=str)}"
        for term, choice in used.items()
        if getattr(policy, term) is None and choice not in (None, usual.get(term))
    ]
    agreed = DEFAULT_SETTINGS | policy.settings
    if other := [f"{name} = {given:.12g}" for name, given in settings.items() if given != agreed.get(name)]:
        lines.append(f"settings = {{ {', '.join(other)} }}")
    return lines


def refuse_choices(lines: list[str]) -> None:
    if lines:
        raise FedworthError(
            f"The policy does not say {' and '.join(lines)}, and what a policy leaves out means the default. "
            "Value the run without that choice, or have the members agree a policy that has it."
        )
