"""Clients who show no training: they send zeros, noise, or earlier global steps."""

import math
from collections.abc import Iterator
from statistics import median

from torch import Tensor

from fedworth.audit.evidence import ROOMY
from fedworth.audit.residuals import Update, examine
from fedworth.results import Sign
from fedworth.updates import History
from fedworth.updates.rounds import sent_rows

# Likenesses, in multiples of what noise gives.
_CHANCE = 4  # noise stays below this 19 times in 20, even against a single peer
_DOUBT = 6  # above this, an update is not clearly noise
_TELLING = 16  # if most clients stay below this, the run cannot tell training from noise
_TRAINING = 30  # above this, a rest is training however alike the others are
_STARK, _CROWD = 100, 12  # among this many peers, this alike, a single update can be judged


def idlers(history: History, untrained: Tensor) -> Iterator[Sign]:
    examined = examine(history)
    for place, rows in sent_rows(history.rounds).items():
        client, updates = history.clients[place], examined.get(place, [])
        echoes = _echoes(updates, history.matrix.dimensions >= ROOMY)
        if echoes:
            evidence = (
                f"echoed earlier global steps in {len(echoes)} of its {len(rows)} rounds: those steps make "
                f"up {median(update.echoed for update in echoes):.0%} of each update, and the rest shows no "
                "training."
            )
            yield Sign(client=client, kind="echo", evidence=evidence, no_training=_is_certain(echoes))
        elif updates and untrained[place]:
            evidence = "sent only what looks like noise: no update clearly resembles anyone's training."
            yield Sign(client=client, kind="no-update", evidence=evidence, no_training=_is_noise(updates))
        elif unchanged := len(rows) - len(updates):
            evidence = f"sent the global model back unchanged in {unchanged} of its {len(rows)} rounds."
            yield Sign(client=client, kind="no-update", evidence=evidence, no_training=not updates)


def _echoes(updates: list[Update], noise_shows: bool) -> list[Update]:
    """Those that are echoes, if they are most of what the client sent."""
    found, trained = [], 0
    for update in updates:
        is_own = update.likeness >= min(_TRAINING, math.sqrt(max(update.usual, _TELLING)))
        is_echo = update.echoed and update.usual > _TELLING and not is_own
        is_echo = is_echo and (noise_shows or not update.has_rest)
        found += [update] if is_echo else []
        trained += is_own
        # From here on, a global step is mostly this client's own work.
        alone = update.share == 1 and update.has_rest and (not is_echo or update is updates[0])
        if alone or (is_own and update.share > 0.5):
            break
    if len(found) < 3:  # so few must each be beyond doubt
        found = [update for update in found if update.echoed > 0.5 and update.likeness < _CHANCE]
    return found if len(found) > trained and 2 * len(found) >= len(updates) else []


def _is_certain(echoes: list[Update]) -> bool:
    """One honest rest can resemble nobody's by chance. Two resemble each other."""
    first = echoes[0]
    return len(echoes) > 1 or not first.has_rest or (first.peers >= _CROWD and first.usual_to_others > _STARK)


def _is_noise(updates: list[Update]) -> bool:
    """Judged by the first update that has peers, since others react to noise and come to resemble it."""
    first = next((update for update in updates if update.peers), None)
    if first is None:
        return False
    follows_steps = first.echoed > 0.5 and (first.has_rest or first is not updates[0])
    return first.to_others < (_DOUBT if len(updates) > 2 else _CHANCE) and not follows_steps
