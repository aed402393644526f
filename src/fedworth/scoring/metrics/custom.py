"""Metrics that are not built in: the user's own, scikit-learn's and torchmetrics'."""

import copy
import inspect
import math
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fedworth.errors import FedworthError, refusing
from fedworth.scoring.layout import Targets
from fedworth.scoring.metrics.base import MOST_KEPT, Metric, MetricSpec, store
from fedworth.scoring.task import Task

_FOLDS = 10  # each costs a call of the function
_LOSS = re.compile("(?<!d2_)(?<![a-z0-9])(loss|error|deviance|distance|divergence|perplexity)$")
_PROBABILITIES = ("y_score", "y_prob", "y_proba", "probas_pred")  # what scikit-learn calls them


def metric_name(metric: Any) -> str:
    function = _unwrapped(metric)
    return str(getattr(function, "__name__", type(function).__name__))


def own_metric(metric: Any) -> MetricSpec:
    function, name = _unwrapped(metric), metric_name(metric)
    library = str(getattr(function, "__module__", ""))
    direction = getattr(metric, "higher_is_better", getattr(function, "higher_is_better", None))
    if direction is None and library.startswith(("sklearn.", "torchmetrics.")):
        direction = not _LOSS.search(name) or name.startswith("d2_")
    spec = partial(MetricSpec, name, higher_is_better=direction is not False)
    if isinstance(metric, type):
        raise FedworthError(f"The metric {name} is a class. Pass an instance of it, as in {name}().")
    if all(hasattr(metric, method) for method in ("update", "compute", "reset")):
        return spec(partial(TorchMetric, name=name, metric=metric), "any")
    if not library.startswith("sklearn."):
        return spec(partial(OwnFunction, name=name, function=metric), "any")

    if hasattr(metric, "_score_func"):  # from make_scorer or get_scorer
        metric, spec = partial(function, **metric._kwargs), partial(spec, higher_is_better=metric._sign > 0)
    if library.endswith("_regression"):
        return spec(partial(ScikitLearnRegression, name=name, function=metric), "numbers", per_channel=True)
    second = list(inspect.signature(function).parameters)[1]
    wants = "decisions" if second == "pred_decision" else "classes"
    wants = "probabilities" if second in _PROBABILITIES or "log_loss" in name else wants
    return spec(partial(ScikitLearn, name=name, function=metric, wants=wants), "classes", per_channel=True)


def _unwrapped(metric: Any) -> Any:
    while isinstance(metric, partial):
        metric = metric.func
    return getattr(metric, "_score_func", metric)


class _CalledForEachFold(Metric):
    def __init__(self, task: Task, name: str) -> None:
        Metric.__init__(self, task)
        self.name, self.fold_count = name, min(_FOLDS, task.test.fold_count)

    def subsets(self, rows: Tensor) -> list[Tensor]:
        """Which of `rows` count for the whole score, and without each fold."""
        folds = self.task.test.folds[rows.cpu()] % self.fold_count
        return [(folds != fold).nonzero().flatten() for fold in range(-1, self.fold_count)]

    def checked(self, score: Callable[[], Any]) -> float:
        with refusing(f"The metric {self.name} fails on the test set, or on nine tenths of it", Exception):
            found = float(score())
            if not math.isfinite(found):
                raise ValueError(f"it returns {found}")
        return found

    def by_fold(
        self, score: Callable[[Tensor, Tensor], Any], models: Tensor, targets: Tensor, rows: Tensor
    ) -> Tensor:
        """`score(outputs, targets)` for each of `models` and each subset."""
        subsets = self.subsets(rows)
        scores = [
            [self.checked(partial(score, each[s], targets[s])) for s in subsets] for each in models.cpu()
        ]
        return torch.tensor(scores, dtype=torch.float64)


class _OnWholeRows(_CalledForEachFold):
    whole_rows = True

    def __init__(self, task: Task, name: str, function: Any) -> None:
        super().__init__(task, name)
        # torchmetrics refuses classes that a table gave as floats.
        self._wants_integers = re.match(
            r"torchmetrics\.(functional\.)?classif", _unwrapped(function).__module__
        )

    def paired(self, outputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """One output against one label each would otherwise broadcast to a square."""
        outputs = outputs.reshape(labels.shape) if outputs.numel() == labels.numel() else outputs
        return outputs, labels.long() if self._wants_integers else labels


class OwnFunction(_OnWholeRows):
    """`function(outputs, labels)`, on CPU tensors. A loss has the attribute `higher_is_better = False`."""

    def __init__(self, task: Task, name: str, function: Callable[[Tensor, Tensor], Any]) -> None:
        super().__init__(task, name, function)
        self._function, shape = function, max(task.shapes, key=len)[1:]
        if any(other[1:].numel() != shape.numel() for other in task.shapes):
            raise FedworthError(
                f"The metric {name} takes all outputs at once, and the batches' differ in shape. Pad them to "
                "one length, or use a built-in metric or a torchmetrics Metric."
            )
        self.keep(task.test.rows, *((shape.numel(),) if task.layout.one_item and shape else shape))
        self._labels = torch.cat([task.layout.aligned_labels(batch) for batch in task.test.batches])

    def update(self, state: Tensor, outputs: Tensor, targets: Targets) -> None:
        rows = state[:, targets.start : targets.start + outputs.shape[1]]
        rows.copy_(outputs.reshape(rows.shape))

    def compute(self, state: Tensor) -> Tensor:
        rows = torch.arange(self.task.test.rows)
        return self.by_fold(lambda *pair: self._function(*self.paired(*pair)), state, self._labels, rows)


class TorchMetric(_OnWholeRows):
    """An object with `update`, `compute` and `reset`. It is copied, and sees a batch at a time."""

    state_shape = (MOST_KEPT,)  # unknown, so one model goes at a time

    def __init__(self, task: Task, name: str, metric: Any) -> None:
        super().__init__(task, name, metric)
        self._copies = [copy.deepcopy(metric) for _ in range(1 + self.fold_count)]
        self._copies = [each.to(task.device) if hasattr(each, "to") else each for each in self._copies]

    def new_state(self, models: int) -> list[list[Any]]:
        for each in self._copies:
            each.reset()
        return [self._copies, *(copy.deepcopy(self._copies) for _ in range(models - 1))]

    def update(self, state: list[list[Any]], outputs: Tensor, targets: Targets) -> None:
        subsets = self.subsets(targets.rows)
        with refusing(f"The metric {self.name} fails on the test set", Exception):
            for copies, own in zip(state, outputs, strict=True):
                for each, rows in zip(copies, subsets, strict=True):
                    if len(rows):
                        each.update(*self.paired(own[rows], targets.labels[rows].to(own.device)))

    def compute(self, state: list[list[Any]]) -> Tensor:
        return torch.tensor(
            [[self.checked(each.compute) for each in copies] for copies in state], dtype=torch.float64
        )


class ScikitLearnRegression(_CalledForEachFold):
    """`function(y_true, y_pred)` on arrays, with a row for each item."""

    def __init__(self, task: Task, name: str, function: Callable[..., Any]) -> None:
        super().__init__(task, name)
        self._function = function
        self.keep(self.width(), task.starts[-1])
        self._targets = task.all_targets()

    def width(self) -> int:
        return self.task.layout.channels

    def update(self, state: Tensor, outputs: Tensor, targets: Targets) -> None:
        store(state, outputs, targets)

    def compute(self, state: Tensor) -> Tensor:
        return self.by_fold(self.score, state.mT, self._targets.labels.T.cpu(), self._targets.rows)

    def score(self, outputs: Tensor, labels: Tensor) -> Any:
        return self._function(labels.squeeze(1).numpy(), outputs.squeeze(1).numpy())


class ScikitLearn(ScikitLearnRegression):
    """A metric of classifiers gets what its second argument names: classes, probabilities or decisions."""

    def __init__(self, task: Task, name: str, function: Callable[..., Any], wants: str) -> None:
        self._wants = wants
        super().__init__(task, name, function)

    def width(self) -> int:
        layout = self.task.layout
        return layout.channels if self._wants != "classes" or layout.multi_label else 1

    def update(self, state: Tensor, outputs: Tensor, targets: Targets) -> None:
        store(state, self.task.guesses(outputs) if self._wants == "classes" else outputs, targets)

    def score(self, outputs: Tensor, labels: Tensor) -> Any:
        layout = self.task.layout
        if self._wants == "classes":
            return super().score(outputs.long(), labels)
        if self._wants == "decisions":
            two = layout.channels == 2 and not layout.multi_label
            return super().score(outputs[:, 1:] - outputs[:, :1] if two else outputs, labels)
        chances = self.task.chances(outputs.double(), 1)
        yes_or_no = layout.multi_label or chances.shape[1] == 2
        chances = chances.chunk(2, 1)[1] if yes_or_no else chances / chances.sum(1, keepdim=True)
        return super().score(chances, labels)
