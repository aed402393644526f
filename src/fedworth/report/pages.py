"""The report, with everyone's figures."""

from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from typing import Any

from markupsafe import Markup

from fedworth.clients import Client
from fedworth.payouts import Payout, pay
from fedworth.policy import Policy
from fedworth.report import explanations
from fedworth.report.letterhead import Letterhead
from fedworth.report.templating import template
from fedworth.results import Result
from fedworth.results.parts import figure_format

_MOST_COLUMNS = 20
_SHOWN_APART = {"roster", "rulings", "test_set", "consortium", "contact"}
Parts = Mapping[Client, Mapping[Any, float]]  # each member's value, by class or by site


@dataclass(frozen=True)
class _Comparison:
    """The same pot split by a rule that ignores value."""

    name: str
    amounts: dict[Client, Decimal]
    moved: float  # the part of the pot that it would give to other members


def report_page(result: Result, payout: Payout | None = None, letterhead: Letterhead | None = None) -> str:
    """Everyone's figures. Without a payout, the values and the warning signs alone."""
    from fedworth.report import plots

    amounts = payout.amounts if payout else {}
    pictures = {"values": Result.plot, "sizes": plots.score_by_size}
    pictures |= {"turnout": plots.turnout} if result.rounds else {}
    policy = payout.policy if payout else result.policy
    agreed = payout.agreed_policy if payout else result.agreed_policy
    written = policy.model_dump(exclude_defaults=True, exclude=_SHOWN_APART) if policy else {}
    return template("report.html").render(
        result=result,
        payout=payout,
        policy=policy,
        result_hash=payout.result_sha256 if payout else result.sha256,
        policy_warning=payout.policy_warning if payout else result.policy_warning,
        members=sorted(result.members, key=lambda member: (-amounts.get(member.client, 0), -member.value)),
        signs=result.signs_by_member,
        figure=figure_format(result.members),
        widest=max([*amounts.values(), *(high for _, high in payout.ranges.values())]) if payout else None,
        comparisons=_comparisons(result, payout) if payout else [],
        plots={name: Markup(draw(result).svg()) for name, draw in pictures.items()},
        classes={number: explanations.class_name(policy, number) for number in _largest(result.by_class)},
        sites={site: site for site in _largest(result.by_site)},
        strongest_of=_strongest,
        letterhead=letterhead or Letterhead.of(policy),
        # The page says this in its own words.
        notes=[
            note for note in result.notes if not (explanations.why_wide(result) and "ranges are wide" in note)
        ],
        terms={
            term: ", ".join(given) if isinstance(given, tuple) else given for term, given in written.items()
        },
        agreed=agreed,
        added=_added_rulings(policy, result.policy, agreed) if policy else set(),
    )


def _added_rulings(policy: Policy, valued_under: Policy | None, agreed: str | None) -> set[str]:
    """The members whose ruling the agreed policy is known to lack."""
    for known in (valued_under, policy.without_rulings()):
        if known and known.sha256 == agreed:
            return {member for member, _ in policy.rulings.items() - known.rulings.items()}
    return set()


def _comparisons(result: Result, payout: Payout) -> list[_Comparison]:
    found = []
    for name, claims in [("Equal", dict.fromkeys(result.values, 1.0)), ("By size", result.sizes)]:
        if any(claims.values()):
            amounts = pay(claims, payout.total, Policy(decimals=payout.policy.decimals)).amounts
            moved = sum(abs(Fraction(amounts[m]) - Fraction(due)) for m, due in payout.due.items())
            found.append(_Comparison(name, amounts, float(moved / 2 / Fraction(payout.total))))
    return found


def _largest(parts: Parts) -> list[Any]:
    """The columns to show: all, or the ones in which the members' values are largest."""
    by_size = sorted(next(iter(parts.values())), key=lambda c: -sum(abs(p.get(c, 0)) for p in parts.values()))
    return sorted(by_size[:_MOST_COLUMNS])


def _strongest(parts: Parts, columns: Mapping[Any, str]) -> float:
    return max(abs(own.get(column, 0)) for own in parts.values() for column in columns) or 1
