"""Results and payouts as people and programs read them."""

from typing import Any

from fedworth.cli.output import print_table, say
from fedworth.errors import FedworthError
from fedworth.payouts import Payout
from fedworth.results import Result


def show_result(result: Result) -> None:
    say(
        f"{(result.metric or 'utility').capitalize()} went from {result.nobody:.4f} to {result.everyone:.4f}"
        + (f" on {result.test_rows:,} test rows." if result.test_rows else "."),
        f"Game {result.game}, estimator {result.estimator}: {result.evaluations:,} coalitions, "
        f"{result.evaluator} evaluator on {result.device}.",
    )
    shares, refusal = _shares(result)
    print_table(
        ["Client", "Value", "95% interval", "Share"],
        (
            [
                member.client,
                f"{member.value:z.4f}",
                "{:z.4f} to {:z7.4f}".format(*member.interval),
                f"{shares[member.client]:z.1%}" if shares else "none",
            ]
            for member in result.members
        ),
    )
    say(*result.notes, *([refusal] if refusal else []))


def result_document(result: Result) -> dict[str, Any]:
    shares, refusal = _shares(result)
    figures = {
        "values": result.values,
        "intervals": result.intervals,
        "shares": shares,
        "no_shares_because": refusal,
    }
    return figures | result.model_dump(exclude={"members"})


def show_payout(payout: Payout, result: Result) -> None:
    values = result.values
    rows = [
        [client, f"{values[client]:z.4f}", f"{amount / payout.pot:.1%}", f"{amount:,}"]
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


def _shares(result: Result) -> tuple[dict[Any, float] | None, str | None]:
    try:
        return result.shares, None
    except FedworthError as refusal:
        return None, str(refusal)
