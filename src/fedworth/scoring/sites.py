"""Scoring through the user's own `evaluate`, which may ask many sites."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fedworth.aggregation.mean import normalised
from fedworth.errors import FedworthError, refusing, whole_number
from fedworth.results import Provenance
from fedworth.run.states import State
from fedworth.scoring.function import as_weights
from fedworth.updates import ModelBatch

Evaluate = Callable[[Any], Any]
_COST = 1e12  # unknown, and taken to be high, so that `auto` asks for few models
_KEPT = "What was scored so far is kept, so the same call goes on from there."
_NO_ROWS = "`evaluate` shows no test rows, so the intervals leave out the luck of the test set."


class EvaluateScorer:
    """`evaluate(weights)` returns a score, or {site: (score, rows)}.

    With the attribute `batch_size`, it takes a list of up to that many weights and returns a list.
    """

    folds, shares_work = 0, False
    classes: tuple[int, ...] = ()

    def __init__(
        self, evaluate: Evaluate, initial: State, ends: ModelBatch, metric: str, without: Sequence[str]
    ) -> None:
        self._evaluate, self._initial, self._without = evaluate, initial, set(without)
        size = getattr(evaluate, "batch_size", None)
        self._takes_lists = size is not None
        self.batch = 1 if size is None else whole_number("evaluate.batch_size", size, least=1)
        higher_is_better = getattr(evaluate, "higher_is_better", True) is not False
        self._sign = 1 if higher_is_better else -1

        replies = list(self._replies(ends))
        self.site_rows = self._find_sites(replies)
        self.sites = tuple(self.site_rows)
        self.ends = torch.stack([self._columns(reply) for reply in replies])
        for name, scores in zip(("initial", "final"), self.ends, strict=True):
            if not scores.isfinite().all():
                sites = [
                    site for site, part in zip(self.sites, scores[1:], strict=True) if not part.isfinite()
                ]
                where = f" at the site {sites[0]!r}" if sites else ""
                raise FedworthError(f"`evaluate` gives the run's {name} model no finite score{where}.")
        left_out = [f"Left out on purpose: the test data of {', '.join(sorted(without))}."] * bool(without)
        self.provenance = Provenance(
            metric=metric,
            metric_built_in=False,
            higher_is_better=higher_is_better,
            test_rows=round(sum(self.site_rows.values())) or None,
            evaluator="evaluate",
            device="cpu",
            notes=(_NO_ROWS, *left_out),
        )

    def scores(self, models: ModelBatch) -> Tensor:
        return torch.stack([self._columns(reply) for reply in self._replies(models)])

    def cost(self) -> float:
        return _COST

    def ingredients(self) -> Iterator[object]:
        yield from (self.ends, self.site_rows)

    def chance(self) -> None:
        """There are no labels to make a constant prediction from."""

    def ensemble(self, models: object) -> None:
        """There are no outputs to mix."""

    def sampler(self, references: object, count: int) -> None:
        """The rows are the function's own."""

    def _replies(self, models: ModelBatch) -> Iterator[Any]:
        for start in range(0, len(models), self.batch):
            weights = [
                as_weights(self._initial, state) for state in models[start : start + self.batch].each()
            ]
            with refusing(f"`evaluate` failed. {_KEPT} The cause", Exception):
                replies = list(self._evaluate(weights)) if self._takes_lists else [self._evaluate(weights[0])]
            if len(replies) != len(weights):
                raise FedworthError(f"`evaluate` was given {len(weights)} models, and scored {len(replies)}.")
            yield from replies

    def _find_sites(self, replies: list[Any]) -> dict[str, float]:
        """Each site's rows. A site that answered for only one of the two has dropped out already."""
        rows = {
            str(site): _site_score(site, answer)[1]
            for reply in replies
            if isinstance(reply, Mapping)
            for site, answer in reply.items()
            if str(site) not in self._without
        }
        if (self._without or isinstance(replies[0], Mapping)) and not any(rows.values()):
            raise FedworthError(
                "No site is left with test rows. `evaluate` must return {site: (score, rows)}."
            )
        return {site: rows[site] for site in sorted(rows) if rows[site]}

    def _columns(self, reply: Any) -> Tensor:
        """The score, and each site's part of it."""
        if not self.sites:
            with refusing("`evaluate` must return a score or {site: (score, rows)}", TypeError, ValueError):
                return torch.tensor([self._sign * float(reply)], dtype=torch.float64)
        answers = {str(site): answer for site, answer in reply.items()} if isinstance(reply, Mapping) else {}
        scores = []
        for site in sorted((self.site_rows.keys() | answers.keys()) - self._without):
            (score, rows), before = _site_score(site, answers.get(site)), self.site_rows.get(site, 0)
            if rows != before:
                raise _dropped_out(site, f"had {before:,g} test rows, and now has {rows:,g}")
            scores += [self._sign * score] * bool(rows)
        shares = normalised(torch.tensor(list(self.site_rows.values()), dtype=torch.float64))
        parts = shares * torch.tensor(scores, dtype=torch.float64)
        return torch.cat([parts.sum(0, keepdim=True), parts])


def _site_score(site: object, answer: Any) -> tuple[float, float]:
    if answer is None or isinstance(answer, Exception):
        raise _dropped_out(str(site), "gave no score" + (f" ({answer})" if answer else ""))
    with refusing(f"`evaluate` must give the site {site!r} a pair (score, rows)", TypeError, ValueError):
        score, rows = answer
        if not 0 <= float(rows) < math.inf:
            raise ValueError(f"it has {rows} rows.")
        if rows and score is None:
            raise _dropped_out(str(site), "gave no score")
        return float(score) if rows else math.nan, float(rows)


def _dropped_out(site: str, how: str) -> FedworthError:
    return FedworthError(
        f"The site {site!r} {how}, and every model must face the same test data. {_KEPT} To value without "
        f"that site's test data, pass without_sites=[{site!r}], or --without-site on the command line."
    )
