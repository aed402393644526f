"""Scoring models with the members' own evaluation code, whatever framework carries them there."""

import random
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fedworth.errors import FedworthError, whole_number
from fedworth.files import PathLike
from fedworth.results import Result
from fedworth.run import Run
from fedworth.scoring.function import Weights
from fedworth.valuation import value

# One message round: for each model, each site's (score, rows), or the reason why it has none.
Ask = Callable[[list[Weights]], Sequence[Mapping[str, tuple[float, float] | Exception]]]

_BATCH_BYTES, _MOST_MODELS = 2**27, 64  # for one site, in one message round
_LOWER = re.compile(r"loss|err(or)?s?\b|entropy|perplexity|\b(r?mse|mae|mape|nll|ppl|[wc]er|brier)\b")
_HIGHER = re.compile(r"\bacc|\b(au(ro|pr)?c|f1|dice|m?iou|precision|recall|r2|bleu|rouge\w*|concordance)\b")


def check_consent(share_models: bool) -> None:
    if share_models is not True:
        raise FedworthError(
            "Scoring at the sites sends every site the models of coalitions, among them each member's own, "
            "and a model can give away the data that it was trained on. If the members agree to that, "
            "pass share_models=True."
        )


def direction(metric: str, higher_is_better: bool | None) -> bool:
    """Whether higher is better. A wrong guess would pay the worst member most, so none is made."""
    if higher_is_better is not None:
        return higher_is_better
    words = re.sub(r"[\W_]+", " ", metric.lower())
    lower, higher = bool(_LOWER.search(words)), bool(_HIGHER.search(words))
    if lower == higher or re.search(r"\bneg", words):
        raise FedworthError(f"Is a higher {metric!r} better? Pass higher_is_better=True or False.")
    return higher


def value_by_asking(
    run: PathLike | Run,
    ask: Ask,
    *,
    metric: str,
    share_models: bool,
    higher_is_better: bool | None = None,
    batch_size: int | None = None,
    **options: Any,
) -> Result:
    """`fedworth.value` with `options`, on the scores that `ask` fetches for batches of shuffled models."""
    check_consent(share_models)
    is_higher = direction(metric, higher_is_better)
    run = run if isinstance(run, Run) else Run(run)
    if batch_size is None:
        size = sum(tensor.nbytes for tensor in run.initial().values())
        batch_size = max(1, min(_MOST_MODELS, _BATCH_BYTES // max(1, size)))

    def evaluate(models: list[Weights]) -> list[Any]:
        # Not from the seed, which members know: a model's place would tell its coalition.
        order = random.SystemRandom().sample(range(len(models)), len(models))
        replies = dict(zip(order, ask([models[place] for place in order]), strict=True))
        return [replies[place] for place in range(len(models))]

    evaluate.__name__ = metric
    vars(evaluate).update(higher_is_better=is_higher, batch_size=whole_number("batch_size", batch_size, 1))
    return value(run, evaluate=evaluate, metric=metric, **options)
