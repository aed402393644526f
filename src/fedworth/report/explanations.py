"""A result in words that need no knowledge of machine learning.

Statements hold these words and are verified letter for letter, so a change needs a new statement version.
"""

import math

from fedworth.policy import Policy
from fedworth.policy.terms import DEFAULT_PRECISION
from fedworth.results import Result, Sign

_METRICS = {
    "accuracy": "the part of the test cases that it gets right",
    "balanced-accuracy": "the part of the test cases that it gets right, with every class counting alike",
    "macro-f1": "how well it finds each class without false alarms",
    "auroc": "how often it ranks a true case above another one, where guessing scores 0.5",
    "average-precision": "how well it puts the true cases first",
    "log-loss": "how far its predicted chances are from what happened",
    "perplexity": "how unsure it is of the next word",
    "brier": "how far its predicted chances are from what happened",
    "dice": "how well the regions that it marks overlap the true ones",
    "iou": "how well the regions that it marks overlap the true ones",
    "r2": "how much of the outcome's variation it explains",
    "squared-error": "how far its predictions are from the true numbers",
    "absolute-error": "how far its predictions are from the true numbers",
    "c-index": "how often it tells which of two cases has its event first",
}
_SIGNS = {
    "no-update": "The member returned the shared model with no work of its own in it.",
    "unproven": "The record cannot show whether the member trained on any data.",
    "echo": "The member sent back progress that the others had already made, in place of new work.",
    "copy": "The member's work is all but identical to another member's.",
    "solo-missing": "The member did not hand in a model trained on its own data alone, as others did.",
    "solo-late": "The member handed in its own model only after it had seen the shared one.",
    "solo-copy": "The model that the member says it trained alone holds the federation's work.",
    "site-bias": "The member's own site scored groups with this member far better than other sites did.",
    "weight-jump": "The amount of data that the member reported changed sharply.",
    "weight-outlier": "The member reported far more data than the others.",
    "non-finite": "Some groups with this member gave a broken model, and were given the lowest score.",
}


def sign_meaning(sign: Sign) -> str:
    return _SIGNS[sign.kind]


def score(result: Result, utility: float) -> str:
    """A utility in the metric's own terms, with enough decimals for four digits of the gain."""
    decimals = max(0, 3 - math.floor(math.log10(abs(result.everyone - result.nobody) or 1)))
    return f"{utility if result.higher_is_better else -utility:z,.{decimals}f}"


def measure(result: Result) -> str:
    """What the score is."""
    if result.metric is None:
        return "The score is a function of the operator's own, and higher is better."
    way = "Higher is better." if result.higher_is_better else "Lower is better, so a gain is a fall."
    cases = f" on {result.test_rows:,} test cases" if result.test_rows else ""
    if result.has_built_in_metric and result.metric in _METRICS:
        return f"The model is scored{cases} by {result.metric}: {_METRICS[result.metric]}. {way}"
    return (
        f"The model is scored{cases} by a function that the operator supplied, under the name "
        f"“{result.metric}”. It is not one of fedworth's own measures. {way}"
    )


def gain(result: Result) -> str:
    """Where the score went, and from which baseline."""
    start, end = score(result, result.nobody), score(result, result.everyone)
    if result.game is None:
        source = "the score with no member"
    elif not isinstance(result.baseline, str | None):
        source = "a fixed starting score"
    elif (
        result.baseline == "chance"
        or result.evaluator == "predictions"
        or result.initial not in (None, result.nobody)
    ):
        source = "what one scores by always giving the same answer"
    else:
        source = "what the model scored before this training"
    return (
        f"The gain counts from a baseline of {start}, which is {source}. Together the members reached {end}."
    )


def noise(result: Result) -> str:
    """Empty unless sampling left more noise than it does by default."""
    if (result.pot_noise or 0) <= DEFAULT_PRECISION:
        return ""
    some, more = ("test cases", "of them") if result.row_sample else ("groups of members", "groups")
    return (
        f"Only some {some} were scored, and that alone may have shifted up to "
        f"{result.pot_noise:.1%} of the total between members. Scoring more {more} would reduce it."
    )


def why_wide(result: Result) -> str:
    if result.game in ("replay", "blend") and not result.alone and _covers_method(result):
        return (
            "The ranges are wide because no member handed in a model trained on its own data alone; such "
            "solo runs would narrow them."
        )
    return ""


def coverage(result: Result) -> list[tuple[str, str]]:
    """What the ranges cover and what they do not, each as a heading and a sentence."""
    found = []
    if result.test_sha256:
        found.append(
            ("Covered: the test cases.", "Others of the same kind would score a little differently.")
        )
    elif result.game:
        found.append(("Not covered: the test cases.", "Only their total scores were seen."))
    found.append(("Covered: sampling.", "If there are too many groups of members, only some are scored."))
    if result.game not in (None, "retrain", "pooled"):
        said = "Groups of members were not trained again. Their scores are predicted from the record"
        found.append(
            ("Covered: the method.", f"{said}, and the ranges allow for the usual error of that.")
            if _covers_method(result)
            else ("Not covered: the method.", f"{said}, and training can differ by more than the ranges.")
        )
    if result.game:
        found.append(
            ("Not covered: the choices.", "Another measure or training run would give other values.")
        )
        found.append(("Not covered: honesty.", "Sizes are taken as reported, and not every cheat is caught."))
    return found


def left_open(result: Result, policy: Policy | None) -> str:
    """What the operator was free to choose."""
    if result.game is None:
        return ""
    terms, said = policy or Policy(), []
    free = ["the measure"] * (terms.metric is None) + ["the test cases"] * (terms.test_set is None)
    if result.is_first_format or not terms.binds(result.agreed_policy):
        free.append("any of the method's settings that no policy names")
    if free:
        said.append(f"The operator was free to choose {' and '.join(free)}.")
    if stated := result.options.model_dump(exclude_defaults=True):
        shown = (f"{k} = {', '.join(v) if isinstance(v, tuple) else v}" for k, v in stated.items())
        said.append(f"The operator also set: {'; '.join(shown)}.")
    if not result.agreed_policy:
        said.append(
            "No policy hash was recorded before training, so nothing shows that the terms were agreed."
        )
    if result.is_first_format:
        said.append("The result is from release 0.2.0 or earlier, and follows the rules of that time.")
    return " ".join(said)


def class_name(policy: Policy | None, number: int) -> str:
    names = policy.classes if policy and policy.classes else ()
    return names[number] if 0 <= number < len(names) else f"class {number}"


def _covers_method(result: Result) -> bool:
    return any(member.method for member in result.members)
