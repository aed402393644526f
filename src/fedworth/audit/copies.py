"""Clients who send another's update, of the same round or the one before."""

from collections import Counter, defaultdict
from collections.abc import Iterator

import torch
from torch.nn.functional import normalize

from fedworth.audit.matching import unit
from fedworth.audit.sample import Sample
from fedworth.results import Sign
from fedworth.updates import History
from fedworth.updates.rounds import sent_rows

# Distances are between directions, so scaling a copy does not hide it.
_SAME = 1e-4
_NEAR = 0.05  # of the median distance to the other updates
_BLURRED = 0.8  # noise as long as the update moves a copy about this far
_WIDTH = 128  # in a crowded round, a random projection to this many numbers keeps distances well enough


def copies(history: History, sample: Sample, idle: list[int]) -> Iterator[Sign]:
    if not sample.can_be_judged:
        return
    sent = sent_rows(history.rounds)
    for client, matches in _matches(sample, idle).items():
        (other, late), count = Counter(matches).most_common(1)[0]
        if 2 * len(matches) < len(sent[client]):
            continue
        when = "had sent in the round before" if late else "sent in the same round"
        yield Sign(
            client=history.clients[client],
            kind="copy",
            evidence=f"sent all but the same update as another client {when}, in {len(matches)} of its "
            f"{len(sent[client])} rounds.",
            other=history.clients[other],
            # Within a round, nothing shows which of the two did the training.
            no_training=late and count > 1,
        )


def _matches(sample: Sample, idle: list[int]) -> dict[int, list[tuple[int, bool]]]:
    """For each client, whom its updates match, and whether a round late."""
    vectors = torch.from_numpy(sample.rows)
    vectors = vectors / vectors.abs().amax(1, keepdim=True).clamp_min(1e-30)
    if min(vectors.shape[1], max(len(index.clients) for index in sample.rounds)) > _WIDTH:
        generator = torch.Generator().manual_seed(0)
        vectors = vectors @ torch.randn(vectors.shape[1], _WIDTH, generator=generator, dtype=vectors.dtype)
    matches = defaultdict(list)
    for round_, index in enumerate(sample.rounds):
        both = [index, *sample.rounds[max(0, round_ - 1) : round_]]
        owners, present = torch.cat([each.clients for each in both]), len(index.clients)
        if not present:
            continue
        directions = normalize(
            vectors[torch.cat([each.updates for each in both])].double(), dim=1, eps=1e-300
        )
        usable = directions.any(1) & ~torch.isin(owners, torch.tensor(idle))
        comparable = usable[:present, None] & usable & (owners != index.clients[:, None])
        distances = (2 - 2 * directions[:present] @ directions.T).clamp_min(0).sqrt()
        # Clients with like data come near each other, but no nearer than each does to itself a round ago.
        drift = distances.masked_fill(owners != index.clients[:, None], 2).fill_diagonal_(2).amin(1)
        distances = distances.masked_fill(~comparable, torch.nan)
        near = torch.minimum(_NEAR * distances.nanmedian(1).values, drift / 2).clamp_min(_SAME)
        nearest, places = distances.nan_to_num(2).min(1)
        late = places >= present
        found = nearest < torch.where(late, _SAME, near)
        for place in (late & ~found & (nearest < _BLURRED) & sample.is_roomy).nonzero().flatten().tolist():
            source = int(owners[places[place]])
            found[place] = _is_blurred_copy(sample, int(index.updates[place]), source, round_)
        for place in found.nonzero().flatten().tolist():
            matches[int(index.clients[place])].append((int(owners[places[place]]), bool(late[place])))
    return matches


def _is_blurred_copy(sample: Sample, row: int, source: int, round_: int) -> bool:
    """A noisy copy of the source's last update resembles those before and after it only through that one."""
    rows = [sample.sent[source].get(round_ + shift) for shift in (-1, -2, 0)]
    if None in rows:
        return False
    update, copied, *around = unit(sample[[row, *filter(None, rows)]])
    through = update @ copied
    return all(abs(update @ v - through * (copied @ v)) < through * (1 - copied @ v) / 4 for v in around)
