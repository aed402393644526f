"""A result's figures, beside those that were worked out again."""

from collections.abc import Iterator

from fedworth.estimators.recompute import recompute
from fedworth.estimators.sampled_rows import allocated
from fedworth.results import Estimate, Result
from fedworth.results.method_error import with_method_margins
from fedworth.verification.differences import fail

# Of the largest value. Machines differ in the last bits, and the surrogate's solves magnify that.
_TOLERANCE = 1e-6
_NONE = Estimate(value=0, sampling=0, test_set=0)
_MARGINS = {"sampling": "sampling", "test_set": "test set's", "method": "method's"}
Pair = tuple[str, float | None, float | None, float]  # what it is, as saved, as found, and the gap allowed


def differences(pairs: Iterator[Pair] | list[Pair], source: str) -> list[str]:
    def shown(figure: float | None) -> str:
        return "none" if figure is None else f"{figure:.10g}"

    return [
        f"{what} is {shown(saved)}, but {source} {shown(found)}"
        for what, saved, found, allowed in pairs
        if saved != found and (saved is None or found is None or abs(saved - found) > allowed)
    ]


def margin_pairs(result: Result, again: Result, kind: str, allowed: float) -> Iterator[Pair]:
    """One of the margins of each value and share. `allowed` is in the metric's units."""
    total = abs(sum(again.values.values())) or 1
    for saved, found in zip(result.members, again.members, strict=True):
        what, share, due = f"the {_MARGINS[kind]} margin of", saved.share or _NONE, found.share or _NONE
        yield f"{what} {saved.client!r}", getattr(saved, kind), getattr(found, kind), allowed
        of_share = allowed / total * (1 + abs(due.value))
        yield f"{what} the share of {saved.client!r}", getattr(share, kind), getattr(due, kind), of_share


def check_own_figures(result: Result) -> None:
    """Refuse unless the seed draws the result's coalitions, and their utilities give its figures."""
    is_newer = result.lineage or result.initial is not None or result.metric_built_in is not None
    if result.is_first_format and (is_newer or not str(result.library).startswith(("0.1.", "0.2."))):
        fail(
            "The result was altered",
            ["it names no baseline, and only release 0.2.0 or earlier left that out"],
        )
    _check_row_sample(result)
    again = recompute(result)
    slack = _TOLERANCE * max(map(abs, again.values.values())) + 1e-12 * abs(again.everyone)
    total = abs(sum(again.values.values())) or 1
    pairs: list[Pair] = [
        ("the score of nobody", result.nobody, again.nobody, 0),
        ("the score of everyone", result.everyone, again.everyone, 0),
        ("the number of coalitions", result.evaluations, again.evaluations, 0),
        ("the number of permutations", result.permutations, again.permutations, 0),
    ]
    for saved, found in zip(result.members, again.members, strict=True):
        name = repr(saved.client)
        share, due = (member.share.value if member.share else None for member in (saved, found))
        pairs += [
            (f"the value of {name}", saved.value, found.value, slack),
            (f"the share of {name}", share, due, slack / total * (1 + abs(due or 0))),
        ]
    # A margin is a square root, which magnifies rounding near zero.
    pairs += margin_pairs(result, again, "sampling", 100 * slack)
    pairs.append(("the sampling noise", result.pot_noise, again.pot_noise, 100 * _TOLERANCE))
    pairs.append(("`converged`", result.converged, again.converged, 0))
    fail("The result was altered", differences(pairs, "its utilities give"))

    bare = result.model_copy(update={"members": tuple(_without_method_margins(result))})
    due_margins = with_method_margins(bare) if result.library else bare
    found_wrong = differences(margin_pairs(result, due_margins, "method", slack), "its figures give")
    found_wrong += [f"it lacks the note: {note}" for note in due_margins.notes if note not in result.notes]
    fail("The result was altered", found_wrong)


def _check_row_sample(result: Result) -> None:
    if sample := result.row_sample:
        due = allocated(
            sample.spreads, result.test_rows or 1, result.everyone - result.nobody, result.precision
        )
        wrong = f"its coalitions had {list(sample.rows)} rows, but its spreads give {list(due.rows)}"
        fail("The result was altered", [wrong] * (sample != due))


def _without_method_margins(result: Result) -> Iterator[Estimate]:
    for member in result.members:
        share = member.share and member.share.model_copy(update={"method": 0})
        yield member.model_copy(update={"method": 0, "share": share})
