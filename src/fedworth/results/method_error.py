"""The third part of an interval: how far a predicted game may lie from true retraining.

Margins here are on a share, in units of an equal share. docs/methods.md says how they were fitted.
"""

import math
from statistics import fmean, pstdev

from fedworth.results.result import Result

_WITHOUT_SOLOS = (
    "The ranges are wide because the run does not show what each member could do alone; solo runs would "
    "narrow them."
)
_PUBLISHED = "The ranges are wide because `{}` is far from retraining; auto with solo runs would narrow them."


def with_method_margins(result: Result) -> Result:
    """The same result, with each value's and share's `method` margin. They follow from its own figures."""
    count, total = len(result.members), math.fsum(result.values.values())
    shares = [count * member.share.value for member in result.members if member.share]
    if result.game in (None, "retrain", "pooled") or result.baseline is None or count < 2:
        return result
    if not shares:  # with no gain to measure by, the values' own size must do
        total = math.fsum(map(abs, result.values.values()))
        shares = [count * value / total if total else 1 for value in result.values.values()]

    note = None
    if result.game not in ("replay", "blend"):
        spread = pstdev(max(0, share) for share in shares)
        margins, note = (
            [0.5 + 0.6 * spread + abs(share - 1) for share in shares],
            _PUBLISHED.format(result.game),
        )
    elif result.alone and result.everyone > result.nobody:
        margins = [(0.1 + 0.4 * _part_predicted(result)) * (1.25 if result.game == "blend" else 1)] * count
    else:
        # 0.5 is replay's widest margin with solo runs: knowing less must not narrow a range.
        margins = [max(0.5, 0.4 + 0.9 * abs(share - 1)) for share in shares]
        note = None if result.alone else _WITHOUT_SOLOS

    weighted = {entry.member for entry in result.attendance if entry.counted} or result.values.keys()
    members = []
    for member, margin in zip(result.members, margins, strict=True):
        # Without weight a member is worth 0 in any game, and the only one with weight is worth all.
        part = margin / count * (member.client in weighted and len(weighted) > 1)
        share = member.share and member.share.model_copy(update={"method": part})
        members.append(member.model_copy(update={"method": part * total, "share": share}))
    notes = (*result.notes, note) if note and note not in result.notes else result.notes
    return result.model_copy(update={"members": tuple(members), "notes": notes})


def _part_predicted(result: Result) -> float:
    """The part of the gain that a member lacks alone, on average. Only that part rests on a prediction."""
    gain, gained = result.everyone - result.nobody, result.gained
    return fmean(min(1, abs(gained.get(member, gain)) / gain) for member in result.values)
