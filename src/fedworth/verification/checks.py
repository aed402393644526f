"""What can be checked from a saved result alone."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedworth.clients import Client
from fedworth.errors import FedworthError
from fedworth.files import PathLike
from fedworth.payouts import Payout, pay
from fedworth.payouts.paying import Earlier, earlier_payouts, split
from fedworth.payouts.payout import load_either
from fedworth.policy import Policy, PolicyChoice, as_policy
from fedworth.policy.money import Amount, in_units, to_units
from fedworth.report.statements import Statements
from fedworth.results import Result
from fedworth.verification.chain import check_chain
from fedworth.verification.figures import check_own_figures
from fedworth.verification.statements import Statement

if TYPE_CHECKING:
    from fedworth.run import Run
    from fedworth.scoring.metrics import MetricChoice

_FIRST_FORMAT = (
    "This result has format version 1, and is checked by the rules of its time: its baseline is the initial "
    "model, the terms that its policy leaves out were open, and its ranges leave out the method's error."
)


@dataclass(frozen=True)
class Verification:
    """What was checked, and held."""

    result_sha256: str
    coalitions: int  # whose utilities gave the values again
    rescored: bool  # whether those utilities were themselves checked against the run and the test set
    largest_difference: float | None  # that rescoring found in a utility
    statements: tuple[Client, ...]  # the members whose statements match
    payout: Payout | None  # every amount, recomputed; None if no pot was given or quoted
    policy_warning: str | None
    notes: tuple[str, ...] = ()  # on the rules that it was checked by


def verify(
    result: Result | Payout | PathLike,
    statements: PathLike | Iterable[PathLike] = (),
    *,
    pot: Amount | None = None,
    policy: PolicyChoice = None,
    earlier: Earlier = (),
    run: "PathLike | Run | None" = None,  # noqa: UP037  # or `inspect.signature` would fail
    model: Any = None,
    test: Any = None,
    metric: "MetricChoice | None" = None,  # noqa: UP037
    evaluate: Any = None,
    device: Any = "auto",
    predictions: Any = None,
    classes: Any = None,
) -> Verification:
    """Recompute a result's values, and every amount, or refuse naming the figure that differs.

    Args:
        result: A result or a payout, or the file of either. A payout brings its pot, its policy and all
            earlier instalments, and each of those is checked.
        statements: Members' pages, or folders of them. They quote the pot.
        pot: An amount to split, if no statement gives one.
        policy: The one that the pot was split under, if that is not the result's.
        earlier: With a result, the instalments that were paid before.
        run: With it, every coalition is scored again too.
        model: As for `value`, like `test`, `evaluate` and `device`.
        metric: The function, if the result's metric is not built in.
        predictions: In place of `run`, the (alone, together, labels) that `value_predictions` was given.
        classes: Their classes, if it was given those too.

    Returns:
        What was checked.

    Example:
        >>> import fedworth
        >>> result = fedworth.shapley(lambda coalitions: coalitions @ [3.0, 1.0], n=2)
        >>> fedworth.verify(result, pot="100.00").payout.amounts
        {0: Decimal('75.00'), 1: Decimal('25.00')}
    """
    if (
        run is None
        and predictions is None
        and any(given is not None for given in (model, test, metric, evaluate))
    ):
        raise FedworthError("Rescoring needs the run as well as the model and the test set.")
    subject = result if isinstance(result, Result | Payout) else load_either(result)
    terms, pages = as_policy(policy), _read(statements)
    if isinstance(subject, Payout):
        _check_same(subject, pot, terms, earlier_payouts(earlier))
        check_chain(subject.chain)
        assert subject.result
        result, terms = subject.result, subject.policy
    else:
        result, terms = subject, terms or subject.policy or Policy()
        check_own_figures(result)
        result.check_valued_under(result.policy or Policy())
        result.check_valued_under(terms)
    digest = result.sha256
    for page in pages:
        page.check_hashes(digest, terms.sha256)
    payout = subject if isinstance(subject, Payout) else _paid(result, pot, terms, earlier, pages)
    if payout and pages:
        written = Statements(payout)
        for page in pages:
            page.check(payout, written)

    before = payout.earlier if payout else ()
    results = [result, *filter(None, (each.result for each in before))]
    difference, notes = None, [_FIRST_FORMAT] * any(each.is_first_format for each in results)
    if run is not None:
        from fedworth.verification.rescoring import rescore_all

        difference, more = rescore_all(result, payout, run, model, test, metric, evaluate, device)
        notes += more
    if predictions is not None:
        from fedworth.verification.predictions import rescore_predictions

        difference = rescore_predictions(result, payout, predictions, classes, metric)
        notes += ["Not rescored: the earlier instalments, which had other predictions."] * bool(before)
    warning = payout.policy_warning if payout else terms.departure_from(result.agreed_policy)
    members = tuple(page.member for page in pages)
    return Verification(
        digest,
        len(result.utilities),
        difference is not None,
        difference,
        members,
        payout,
        warning,
        tuple(notes),
    )


def _paid(
    result: Result, pot: Amount | None, policy: Policy, earlier: Earlier, pages: list[Statement]
) -> Payout | None:
    check_chain(chain := earlier_payouts(earlier))
    if pot is None and pages:
        pot = pages[0].quoted("pot").replace(",", "")
    if pot is None:
        return None
    # Release 0.2.0 paid however noisy the values were, and only a statement shows that it ran `shapley`.
    if pages and result.baseline is None and not chain and all(page.version == 1 for page in pages):
        return split(result, pot, policy)
    return pay(result, pot, policy, earlier=chain)


def _check_same(payout: Payout, pot: Amount | None, policy: Policy | None, chain: tuple[Payout, ...]) -> None:
    decimals = payout.policy.decimals
    if pot is not None and to_units(pot, decimals, "The pot") != in_units(payout.pot, decimals):
        raise FedworthError(f"The payout's pot is {payout.pot:f}, not {pot}.")
    if policy and policy.sha256 != payout.policy.sha256:
        raise FedworthError(f"The payout's policy has the hash {payout.policy.sha256}, not {policy.sha256}.")
    if chain != payout.earlier[: len(chain)]:
        raise FedworthError("The payout's earlier instalments are not those that were given.")


def _read(statements: PathLike | Iterable[PathLike]) -> list[Statement]:
    pages: list[Statement] = []
    for path in map(Path, [statements] if isinstance(statements, str | os.PathLike) else statements):
        files = sorted(path.glob("*.html")) if path.is_dir() else [path]
        if not files:
            raise FedworthError(f"The folder {path} holds no statements.")
        pages += map(Statement.read, files)
    return pages
