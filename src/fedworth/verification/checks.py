"""What can be checked from a saved result alone."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedworth.clients import Client
from fedworth.errors import FedworthError
from fedworth.estimators.recompute import recompute
from fedworth.files import PathLike
from fedworth.payouts import Payout, pay
from fedworth.policy import Policy, PolicyChoice, as_policy
from fedworth.policy.money import Amount
from fedworth.report.statements import Statement, statement_figures
from fedworth.results import Estimate, Result
from fedworth.verification.differences import fail

if TYPE_CHECKING:
    from fedworth.run import Run
    from fedworth.scoring.metrics import MetricChoice

# Of the largest value. Machines differ in the last bits, and the surrogate's solves magnify that.
_TOLERANCE = 1e-6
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
    result: Result | PathLike,
    statements: PathLike | Iterable[PathLike] = (),
    *,
    pot: Amount | None = None,
    policy: PolicyChoice = None,
    run: "PathLike | Run | None" = None,
    model: Any = None,
    test: Any = None,
    metric: "MetricChoice | None" = None,
    evaluate: Any = None,
    device: Any = "auto",
    predictions: Any = None,
    classes: Any = None,
) -> Verification:
    """Recompute a result's values, and every amount, or refuse naming the figure that differs.

    Args:
        result: The result, or its file.
        statements: Members' pages, or folders of them. They quote the pot.
        pot: An amount to split, if no statement gives one.
        policy: The one that the pot was split under, if that is not the result's.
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
    result = result if isinstance(result, Result) else Result.load(result)
    policy, pages = as_policy(policy) or result.policy or Policy(), _read(statements)
    _check_values(result)
    result.check_valued_under(result.policy or Policy())
    result.check_valued_under(policy)

    digest = result.sha256
    for page in pages:
        _check_hashes(page, digest, policy)
    if pot is None and pages:
        pot = pages[0].quoted("pot").replace(",", "")
    payout = None if pot is None else pay(result, pot, policy)
    if payout and pages:
        figures = statement_figures(result, payout)
        for page in pages:
            _check_statement(page, figures)

    difference = None
    if run is not None:
        from fedworth.verification.rescoring import rescore

        difference = rescore(result, run, model, test, metric, evaluate, device)
    if predictions is not None:
        from fedworth.verification.predictions import rescore_predictions

        difference = rescore_predictions(result, predictions, classes, metric)
    warning = payout.policy_warning if payout else result.policy_warning
    members = tuple(page.member for page in pages)
    notes = (_FIRST_FORMAT,) * (result.library is not None and result.baseline is None)
    return Verification(
        digest, len(result.utilities), difference is not None, difference, members, payout, warning, notes
    )


def _read(statements: PathLike | Iterable[PathLike]) -> list[Statement]:
    pages: list[Statement] = []
    for path in map(Path, [statements] if isinstance(statements, str | os.PathLike) else statements):
        files = sorted(path.glob("*.html")) if path.is_dir() else [path]
        if not files:
            raise FedworthError(f"The folder {path} holds no statements.")
        pages += map(Statement.read, files)
    return pages


def _check_values(result: Result) -> None:
    again = recompute(result)
    slack = _TOLERANCE * max(map(abs, again.values.values())) + 1e-12 * abs(again.everyone)
    total = abs(sum(again.values.values())) or 1
    pairs: list[tuple[str, float, float, float]] = [
        ("the score of nobody", result.nobody, again.nobody, 0),
        ("the score of everyone", result.everyone, again.everyone, 0),
        ("the number of coalitions", result.evaluations, again.evaluations, 0),
        ("the number of utilities", len(result.utilities), again.evaluations, 0),
    ]
    none = Estimate(value=0, sampling=0, test_set=0)
    for saved, found in zip(result.members, again.members, strict=True):
        name, share, due = repr(saved.client), saved.share or none, found.share or none
        pairs += [
            (f"the value of {name}", saved.value, found.value, slack),
            (f"the share of {name}", share.value, due.value, slack / total * (1 + abs(due.value))),
            # A margin is a square root, which magnifies rounding near zero.
            (f"the sampling margin of {name}", saved.sampling, found.sampling, 100 * slack),
            (
                f"the sampling margin of the share of {name}",
                share.sampling,
                due.sampling,
                100 * slack / total,
            ),
        ]
    fail(
        "The result was altered",
        [
            f"{what} is {saved:.10g}, but its utilities give {found:.10g}"
            for what, saved, found, allowed in pairs
            if abs(saved - found) > allowed
        ],
    )


def _check_hashes(page: Statement, digest: str, policy: Policy) -> None:
    if (quoted := page.quoted("result hash")) != digest:
        raise FedworthError(
            f"The statement {page.path} quotes the result hash {quoted}, but this result has {digest}. "
            "One of them was altered, or they do not belong together."
        )
    if (quoted := page.quoted("policy hash")) != policy.sha256:
        raise FedworthError(
            f"The statement {page.path} quotes the policy hash {quoted}, but this policy has "
            f"{policy.sha256}. Ask for the file that the pot was split under, and give it with --policy."
        )


def _check_statement(page: Statement, figures: dict[Client, dict[str, str]]) -> None:
    if page.member not in figures:
        raise FedworthError(f"The statement {page.path} is for {page.member!r}, who is not in the result.")
    due, shown = figures[page.member], {name for name, _ in page.figures}
    differences = [
        f"its {name} reads {text!r}, and should read {due.get(name, '')!r}"
        for name, text in page.figures
        if text.split() != due.get(name, "").split()
    ]
    differences += [f"it lacks its {name}" for name, text in due.items() if text and name not in shown]
    fail(f"The statement of {page.member!r} ({page.path}) does not match the result", differences)
