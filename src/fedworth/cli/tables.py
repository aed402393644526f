"""Results and payouts as people and programs read them."""

from typing import Any

from fedworth.cli.output import print_table, say
from fedworth.payouts import Payout
from fedworth.report import words
from fedworth.results import Result
from fedworth.results.parts import figure_format


def show_result(result: Result) -> None:
    permutations = f" in {result.permutations:,} permutations" if result.permutations else ""
    warn(result.policy_warning)
    say(
        words.progress(result),
        f"Game {result.game}, estimator {result.estimator}: {result.evaluations:,} coalitions{permutations}, "
        f"{result.evaluator} evaluator on {result.device}.",
    )
    sampled, figure = any(member.sampling for member in result.members), figure_format(result.members)
    width = max(len(figure(member.interval[1])) for member in result.members)
    print_table(
        ["Client", "Value", "95% interval", *["± sampling", "± test set"] * sampled, "Share"],
        (
            [
                member.client,
                figure(member.value),
                " to ".join(figure(end).rjust(width) for end in member.interval),
                *[figure(member.sampling), figure(member.test_set)] * sampled,
                f"{member.share.value:z.1%}" if member.share else "none",
            ]
            for member in result.members
        ),
    )
    if result.pot_noise:
        say(f"Sampling noise moves at most {result.pot_noise:.2%} of a pot, 19 times in 20.")
    say(*result.notes, *filter(None, [words.why_no_shares(result)]))
    show_signs(result)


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
        "remarks": payout.remarks,
        "signs": [sign.model_dump() for sign in payout.result.signs] if payout.result else [],
        "policy_warning": payout.policy_warning,
        "policy_sha256": payout.policy.sha256,
        "result_sha256": payout.result_sha256,
    }
