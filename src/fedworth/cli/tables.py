"""Results and payouts as people and programs read them."""

import math
from collections.abc import Callable
from typing import Any

from fedworth.cli.output import print_table, say
from fedworth.errors import FedworthError
from fedworth.payouts import Payout
from fedworth.results import Result


def show_result(result: Result) -> None:
    permutations = f" in {result.permutations:,} permutations" if result.permutations else ""
    say(
        result.progress[0].upper()
        + result.progress[1:]
        + (f" on {result.test_rows:,} test rows." if result.test_rows else "."),
        f"Game {result.game}, estimator {result.estimator}: {result.evaluations:,} coalitions{permutations}, "
        f"{result.evaluator} evaluator on {result.device}.",
    )
    sampled, figure = any(member.sampling for member in result.members), _figure_format(result)
    print_table(
        ["Client", "Value", "95% interval", *["± sampling", "± test set"] * sampled, "Share"],
        (
            [
                member.client,
                figure(member.value),
                " to ".join(figure(end).rjust(len(figure(-abs(end)))) for end in member.interval),
                *[figure(member.sampling), figure(member.test_set)] * sampled,
                f"{member.share.value:z.1%}" if member.share else "none",
            ]
            for member in result.members
        ),
    )
    if result.pot_noise:
        say(f"Sampling noise moves at most {result.pot_noise:.2%} of a pot, 19 times in 20.")
    say(*result.notes, *filter(None, [_why_no_shares(result)]))


def result_document(result: Result) -> dict[str, Any]:
    refusal = _why_no_shares(result)
    return {
        "values": result.values,
        "intervals": result.intervals,
        "shares": None if refusal else result.shares,
        "share_intervals": None if refusal else result.share_intervals,
        "no_shares_because": refusal,
    } | result.model_dump(exclude={"utilities"})


def show_payout(payout: Payout, result: Result) -> None:
    values, figure = result.values, _figure_format(result)
    rows = [
        [client, figure(values[client]), f"{amount / payout.pot:.1%}", f"{amount:,}"]
        for client, amount in payout.amounts.items()
    ]
    print_table(
        ["Member", "Value", "Part of pot", "Amount"], [*rows, ["Total", "", "100.0%", f"{payout.pot:,}"]]
    )


def payout_document(payout: Payout) -> dict[str, Any]:
    # As text, which a JSON reader cannot round.
    return {
        "pot": str(payout.pot),
        "amounts": {client: str(amount) for client, amount in payout.amounts.items()},
    }


def _figure_format(result: Result) -> Callable[[float], str]:
    """Enough decimals for three digits of the largest value, whatever the metric's scale."""
    largest = max(map(abs, result.values.values())) or 1
    decimals = max(4 if largest < 1 else 0, 2 - math.floor(math.log10(largest)))
    return lambda number: f"{number:z,.{decimals}f}"


def _why_no_shares(result: Result) -> str | None:
    try:
        result.check_gain()
    except FedworthError as refusal:
        return str(refusal)
    return None
