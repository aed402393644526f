"""The pages. Each is one HTML file with no script, and nothing to fetch."""

import json
from dataclasses import dataclass
from decimal import Decimal
from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined, Template
from markupsafe import Markup

from fedworth.clients import Client
from fedworth.errors import FedworthError
from fedworth.payouts import Payout, pay
from fedworth.policy import Policy
from fedworth.report import statements, words
from fedworth.results import Member, Result
from fedworth.results.parts import figure_format
from fedworth.text import legible

_MOST_CLASSES = 20


@dataclass(frozen=True)
class _Comparison:
    """The same pot split by a rule that ignores value."""

    name: str
    amounts: dict[Client, Decimal]
    moved: float  # the part of the pot that it would give to other members


def report_page(result: Result, payout: Payout | None = None) -> str:
    """Everyone's figures. Without a payout, the values and the warning signs alone."""
    from fedworth.report import plots

    amounts = payout.amounts if payout else {}
    pictures = {"values": Result.plot, "sizes": plots.score_by_size}
    pictures |= {"turnout": plots.turnout} if result.rounds else {}
    classes = _classes(result.members)
    policy = payout.policy if payout else result.policy
    return _template("report.html").render(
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
        classes=classes,
        strongest=max((abs(m.by_class.get(c, 0)) for m in result.members for c in classes), default=0) or 1,
    )


def statement_page(payout: Payout, member: Client) -> str:
    """One member's figures, and nobody else's."""
    if not payout.result or member not in payout.amounts:
        raise FedworthError(f"The payout has no result with the member {member!r} to make a statement from.")
    return render_statement(
        member, statements.statement_figures(payout.result, payout)[member], payout.result
    )


def render_statement(member: Client, figures: dict[str, str], result: Result) -> str:
    return _template("statement.html").render(
        figures=figures, member=json.dumps(member), version=statements.VERSION, game=result.game
    )


def _comparisons(result: Result, payout: Payout) -> list[_Comparison]:
    found = []
    for name, claims in [("Equal", dict.fromkeys(result.values, 1.0)), ("By size", result.sizes)]:
        if any(claims.values()):
            amounts = pay(claims, payout.pot, Policy(decimals=payout.policy.decimals)).amounts
            moved = sum(
                abs(payout.part(amounts[m]) - payout.part(paid)) for m, paid in payout.amounts.items()
            )
            found.append(_Comparison(name, amounts, moved / 2))
    return found


def _classes(members: tuple[Member, ...]) -> list[int]:
    """Those to show: all, or the ones on which the members' values are largest."""
    by_size = sorted(members[0].by_class, key=lambda c: -sum(abs(m.by_class.get(c, 0)) for m in members))
    return sorted(by_size[:_MOST_CLASSES])


@cache
def _template(name: str) -> Template:
    environment = Environment(
        loader=PackageLoader("fedworth.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda shown: shown if isinstance(shown, Markup) else legible(shown),
    )
    environment.globals["words"] = words
    environment.filters |= {"money": words.money, "grouped": "{:,}".format, "percent": "{:z.1%}".format}
    return environment.get_template(name)
