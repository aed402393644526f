"""Results and payouts as people and programs read them."""

from collections.abc import Callable
from typing import Any

from fedworth.cli.output import print_table, say
from fedworth.payouts import Payout
from fedworth.report import words
from fedworth.results import Result
from fedworth.results.parts import Member, figure_format

_SCORERS = {"general": "the module", "perceptron": "the perceptron scorer"}


def show_result(result: Result) -> None:
    permutations = f" in {result.permutations:,} permutations" if result.permutations else ""
    warn(result.policy_warning)
    say(
        words.progress(result),
        f"Game {result.game}, estimator {result.estimator}: {result.evaluations:,} coalitions{permutations}, "
        f"scored by {_SCORERS.get(str(result.evaluator), result.evaluator)}"
        + f" on {result.device}" * (result.evaluator in ("general", "perceptron"))
        + ".",
    )
    sampled, figure = any(member.sampling for member in result.members), figure_format(result.members)
    alone = bool(result.alone)
    width = max(len(figure(member.interval[1])) for member in result.members)
    print_table(
        [
            "Client",
            "Value",
            "95% interval",
            *["± sampling"] * sampled,
            "Share",
            *["Alone", "Gained by joining"] * alone,
        ],
        (
            [
                member.client,
                figure(member.value),
                " to ".join(figure(end).rjust(width) for end in member.interval),
                *[figure(member.sampling)] * sampled,
                f"{member.share.value:z.1%}" if member.share else "none",
                *(_alone(result, member, figure) if alone else []),
            ]
            for member in result.members
        ),
    )
    if sites := list(result.members[0].by_site):
        say("Each value, split by the site whose test data shows it:")
        print_table(
            ["Client", *sites], ([m.client, *map(figure, m.by_site.values())] for m in result.members)
        )
    if result.pot_noise:
        of_rows = "Most coalitions were scored on a sample of the test rows. " * bool(result.row_sample)
        say(f"{of_rows}Sampling noise moves at most {result.pot_noise:.2%} of a pot, 19 times in 20.")
    say(*result.notes, *filter(None, [words.why_no_shares(result)]))
    show_signs(result)


def _alone(result: Result, member: Member, figure: Callable[[float], str]) -> list[str]:
    if member.alone is None:
        return ["no solo run", ""]
    score = member.alone if result.higher_is_better else -member.alone
    return ["about " * member.alone_is_estimate + figure(score), figure(result.everyone - member.alone)]


def show_signs(result: Result) -> None:
    say(*(f"Warning sign ({words.SIGNS[sign.kind].lower()}): {sign}" for sign in result.signs))


def warn(policy_warning: str | None) -> None:
    if policy_warning:
        say("!" * 72, policy_warning, "!" * 72)


def result_document(result: Result) -> dict[str, Any]:
    refusal = words.why_no_shares(result)
    return {
        "values": result.values,
        "intervals": result.intervals,
        "shares": None if refusal else result.shares,
        "share_intervals": None if refusal else result.share_intervals,
        "alone": result.alone,
        "gained": result.gained,
        "no_shares_because": refusal,
        "policy_warning": result.policy_warning,
        "result_sha256": result.sha256,
    } | result.model_dump(exclude={"utilities"})


def show_payout(payout: Payout, result: Result) -> None:
    values, figure, currency = result.values, figure_format(result.members), payout.policy.currency
    ranges = {member: list(map(words.money, ends)) for member, ends in payout.ranges.items()}
    width = max((len(high) for _, high in ranges.values()), default=0)
    rows = [
        [
            member,
            figure(values[member]),
            f"{payout.part(amount):.1%}",
            words.money(amount),
            " to ".join(end.rjust(width) for end in ranges.get(member, [])),
        ]
        for member, amount in payout.amounts.items()
    ]
    warn(payout.policy_warning)
    print_table(
        ["Member", "Value", "Part of pot", f"Amount, {currency}" if currency else "Amount", "95% range"],
        [*rows, ["Total", "", "100.0%", words.money(payout.pot), ""]],
    )
    if payout.earlier:
        say(f"Instalment {len(payout.chain)}. The pots so far come to {words.money(payout.total)}.")
        account = payout.due, payout.paid_so_far, payout.balance
        print_table(
            ["Member", "Due so far", "Paid in all", "Balance"],
            ([member, *(words.money(column[member]) for column in account)] for member in payout.amounts),
        )
    # The usual remark on a negative value needs no line for each member.
    say(words.rule(payout.policy))
    say(
        *(
            f"{member}: {said}"
            for member, said in payout.remarks.items()
            if said not in words.rule(payout.policy)
        )
    )


def payout_document(payout: Payout) -> dict[str, Any]:
    # As text, which a JSON reader cannot round.
    return {
        "pot": f"{payout.pot:f}",
        "currency": payout.policy.currency,
        "amounts": {member: f"{amount:f}" for member, amount in payout.amounts.items()},
        "ranges": {member: [f"{end:f}" for end in ends] for member, ends in payout.ranges.items()},
        "instalment": len(payout.chain),
        "due": {member: f"{amount:f}" for member, amount in payout.due.items()},
        "balance": {member: f"{amount:f}" for member, amount in payout.balance.items()},
        "remarks": payout.remarks,
        "signs": [sign.model_dump() for sign in payout.result.signs] if payout.result else [],
        "policy_warning": payout.policy_warning,
        "policy_sha256": payout.policy.sha256,
        "result_sha256": payout.result_sha256,
    }
