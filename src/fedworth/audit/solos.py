"""Solo runs that are missing, late, or taken from the federation's models."""

from collections.abc import Iterator

import numpy as np

from fedworth.audit.borrowing import borrowed_solos
from fedworth.audit.sample import Sample
from fedworth.results import Sign
from fedworth.updates import History


def solo_signs(history: History, sample: Sample) -> Iterator[Sign]:
    run, weights = history.run, history.run.weights_by_client()
    counted = [client for client in history.clients if any(weights[client].values())]
    handed_in = sum(client in run.solos for client in counted)
    for client in counted if handed_in else ():
        if client not in run.solos:
            evidence = (
                f"has no solo run, though {handed_in:,} of the {len(counted):,} clients have one. What it "
                "could do alone is unknown, which affects every member's value."
            )
            yield Sign(client=client, kind="solo-missing", evidence=evidence)
        elif late := [solo.after_round for solo in run.solo_checkpoints(client) if solo.late]:
            evidence = (
                f"handed in its solo run after round {max(late)}, and had joined in round "
                f"{min(weights[client])}. By then it had seen the shared model, and could have built on it."
            )
            yield Sign(client=client, kind="solo-late", evidence=evidence)
    if not handed_in or not sample.can_be_judged:
        return

    totals = np.array([sum(weights[client].values()) for client in history.clients])
    hidden = {client for round_ in run.rounds if not round_.has_models for client in round_.weights}
    for found in borrowed_solos(sample, totals / totals.sum(), [c not in hidden for c in history.clients]):
        usual = "" if found.usual is None else f", where other solo runs typically reach {found.usual:.1%}"
        evidence = (
            "handed in a solo run that seems to be built on the shared model of round "
            f"{history.rounds[found.round].number}. That model accounts for {found.likeness:.1%} of what "
            f"the solo run changed{usual}. Work done alone would have more of its own."
        )
        if totals[found.client]:
            yield Sign(client=history.clients[found.client], kind="solo-copy", evidence=evidence)
