"""Members in whose coalitions the model overflowed."""

from collections.abc import Iterator

from fedworth.results import Result, Sign


def non_finite_signs(result: Result) -> Iterator[Sign]:
    """They name the members that all such coalitions share or, failing that, those of the smallest ones."""
    masks = [int(name, 16) for name in result.non_finite]
    if not masks:
        return
    places, fewest = range(len(result.members)), min(mask.bit_count() for mask in masks)
    suspects = [place for place in places if all(mask >> place & 1 for mask in masks)] or [
        place for place in places if any(mask >> place & 1 for mask in masks if mask.bit_count() == fewest)
    ]
    for place in suspects:
        count = sum(mask >> place & 1 for mask in masks)
        evidence = (
            f"was in {count:,} of the groups whose model gave no usable score. Each such group took the "
            "lowest score of any other."
        )
        ids = (entry.client for entry in result.attendance if entry.member == result.members[place].client)
        yield Sign(client=next(ids), kind="non-finite", evidence=evidence)
