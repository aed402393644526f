"""Instalments, each worked out again from its result and those before it."""

from fedworth.errors import FedworthError
from fedworth.payouts import Payout, pay
from fedworth.verification.differences import fail
from fedworth.verification.figures import check_own_figures

_FIGURES = {"amounts": "amount", "due": "due", "ranges": "range", "claims": "claim", "remarks": "remark"}


def check_chain(chain: tuple[Payout, ...]) -> None:
    for place, saved in enumerate(chain):
        problem = f"Instalment {place + 1} of the payout" if len(chain) > 1 else "The payout"
        if not saved.result:
            raise FedworthError(f"{problem} was made from plain values, so there is nothing to check it by.")
        try:
            check_own_figures(saved.result)
            if saved.result.policy:
                saved.result.check_valued_under(saved.result.policy)
            again = pay(saved.result, saved.pot, saved.policy, earlier=chain[:place])
        except FedworthError as error:
            raise FedworthError(f"{problem} does not hold. {error}") from error
        wrong = [
            f"the {name} of {member!r} is {said}, and should be {due}"
            for field, name in _FIGURES.items()
            for member in again.amounts
            if (said := getattr(saved, field).get(member)) != (due := getattr(again, field).get(member))
        ]
        wrong += ["its warning about the policy differs"] * (saved.policy_warning != again.policy_warning)
        fail(f"{problem} was altered", wrong)
