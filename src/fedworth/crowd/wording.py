"""Thresholds, plans and training as people read them."""

from dataclasses import asdict
from typing import Any

from fedworth.crowd.pilot import Pilot
from fedworth.crowd.planning import Plan, rounded_up
from fedworth.crowd.tables import device_columns
from fedworth.crowd.threshold import Threshold
from fedworth.crowd.training import Fit
from fedworth.crowd.worth import DataWorth

Table = tuple[list[str], list[list[str]]]  # headers and rows
SHOWN = 30  # rows of a long table


def describe_threshold(best: Threshold) -> list[str]:
    return [
        f"Ask for θ ≤ {best.theta:.6g}" + (", to stay within the cap on rounds." if best.capped else "."),
        f"{round(best.participants, 1):,.12g} of {best.devices:,} devices would take part"
        + (f", and equation 3 gives {best.rounds:,} rounds" if best.rounds else "")
        + f". The server's utility is {best.objective:,.6g}.",
    ]


def describe_plan(plan: Plan) -> list[str]:
    rate, joined, admitted = plan.quoted_rate, int(plan.joins.sum()), int(plan.admitted.sum())
    turnout = f"{joined:,} of {len(plan.market):,} devices would join."
    if plan.threshold < 1:
        turnout += f" Admit the {admitted:,} with θ ≤ {plan.threshold:.4g}."
    balance = "leaves the server" if plan.utility >= 0 else "is more than it is worth, by"
    return [
        f"Offer the rate {rate}: an admitted device that reaches θ is paid {rate} × (1 − θ).",
        turnout,
        f"The worst θ is then {plan.worst_theta:.4f}"
        + (
            f", so expect {plan.rounds:,} rounds at the constant {plan.constant:.4g}." if plan.rounds else "."
        ),
        f"The model is worth {amount(plan.utility + plan.total_cost)} and costs {amount(plan.total_cost)}, "
        f"which {balance} {amount(abs(plan.utility))}.",
        *_basis(plan),
    ]


def _basis(plan: Plan) -> list[str]:
    """Where the model's worth came from."""
    worth, forecast = plan.offers.worth, plan.forecast
    if isinstance(worth, Pilot) and forecast:
        rounds = f", for {worth.result.rounds:,} rounds" if worth.result.rounds else ""
        return [
            f"Trained as the pilot was{rounds}, its {forecast.metric} should be {forecast.score:z.4f}, "
            f"in the range {forecast.low:z.4f} to {forecast.high:z.4f}.",
            *(f"This extrapolates beyond the pilot. {how}" for how in forecast.extrapolations),
            *["Valued without solo runs, the pilot may understate the data's worth."] * worth.may_understate,
        ]
    if isinstance(worth, DataWorth) and worth.beta is None:
        return [
            f"That assumes a worth of {amount(worth.full_worth(plan.market))} for a perfect model from all "
            "the devices. --beta sets it, and --pilot measures it."
        ]
    return []


def plan_figures(plan: Plan) -> dict[str, Any]:
    return {
        "rate": plan.rate,
        "quoted_rate": plan.quoted_rate,
        "threshold": plan.threshold,
        "joined": int(plan.joins.sum()),
        "admitted": int(plan.admitted.sum()),
        "worst_theta": plan.worst_theta,
        "rounds": plan.rounds,
        "total_cost": plan.total_cost,
        "server_utility": plan.utility,
        "forecast": asdict(plan.forecast) if plan.forecast else None,
    }


def options_table(options: dict[str, Plan]) -> Table:
    return _table(
        [
            {
                "Option": name,
                "Rate": plan.quoted_rate,
                "Admitted": f"{plan.admitted.sum():,}",
                "Score": f"{plan.forecast.score:z.4f}" if plan.forecast else None,
                "Rounds": f"{plan.rounds:,}" if plan.rounds else None,
                "Total cost": amount(plan.total_cost),
                "Server's utility": amount(plan.utility),
            }
            for name, plan in options.items()
        ]
    )


def further_table(plan: Plan) -> Table:
    return _table(
        [
            {
                "Next device": f"{step.devices[0]}"
                + (f" and {len(step.devices) - 1:,} more" if len(step.devices) > 1 else ""),
                "Rate": rounded_up(step.rate),
                "Score": None if step.score is None else f"{step.score:z.4f}",
                "Adds": amount(step.worth),
                "Costs": amount(step.cost),
            }
            for step in plan.further(SHOWN)
        ]
    )


def _table(rows: list[dict[str, str | None]]) -> Table:
    """Without the columns that have no figures."""
    headers = [header for header, cell in rows[0].items() if cell is not None]
    return headers, [[str(row[header]) for header in headers] for row in rows]


def devices_table(plan: Plan) -> Table:
    cheapest = device_columns(plan, plan.offers.device_rates.argsort(kind="stable")[:SHOWN])
    return ["Device", "Status", "θ", "Reward", "Profit", "Lowest rate"], [
        [str(name), status, f"{theta:.4f}", amount(reward), amount(profit), rounded_up(lowest)]
        for name, status, theta, reward, profit, lowest in zip(*cheapest.values(), strict=True)
    ]


def rounds_table(fit: Fit) -> Table:
    """Every round of a short training. Of a long one, rounds 1, 2, 4, 8, ... and the last."""
    count = len(fit.history)
    return ["Round", "Objective", "Duality gap", "Worst certified θ"], [
        [f"{number:,}", f"{each.objective:#.8g}", f"{each.gap:.2e}", f"{each.thetas.max():.4f}"]
        for number, each in enumerate(fit.history, 1)
        if count <= SHOWN or number.bit_count() == 1 or number == count
    ]


def amount(money: float) -> str:
    return f"{money:.3g}" if 1e-9 < abs(money) < 0.01 else f"{money:z,.{2 if abs(money) >= 1000 else 4}f}"
