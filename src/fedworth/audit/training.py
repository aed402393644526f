"""The test of training.

A member without data can send only a mix of what it has seen, and noise. So take out what it has
seen. Training leaves something that matches the other members' updates. Noise matches only by chance.
"""

from collections.abc import Iterator, Sequence
from statistics import fmean, median
from typing import Literal

import numpy as np

from fedworth.audit.matching import Match, basis, match, match_by_layer, without
from fedworth.audit.novelty import Novelty, novelty
from fedworth.audit.sample import Sample
from fedworth.results import Sign
from fedworth.updates import History
from fedworth.updates.rounds import evenly_spaced, sent_rows

FEWEST_PARAMETERS = 12  # in fewer, a few earlier steps explain any update
_ROOMY = 256  # in fewer parameters, honest updates too can match no better than chance
_GLANCE, _EXAMINED = 3, 8  # updates of each client: at first, and if those leave a doubt
_HABIT = 3  # it takes this many updates to call a client an echo
_FAINT = 0.25  # of the match that the other solo runs show

Verdict = Literal["echo", "unproven"]


def training_signs(history: History, sample: Sample) -> Iterator[Sign]:
    examined = examine(sample)
    doubts, sent = verdicts(sample, examined), sent_rows(history.rounds)
    attended = history.run.weights_by_client()
    for place, rows in sent.items():
        client, unchanged = history.clients[place], len(rows) - len(sample.sent[place])
        if place in doubts:
            evidence = _evidence(doubts[place], place, examined, len(rows), len(sample.sent[place]))
            yield Sign(client=client, kind=doubts[place], evidence=evidence, no_training=True)
        elif unchanged:
            rounds = sum(weight > 0 for weight in attended[client].values())
            evidence = f"sent the global model back unchanged in {unchanged} of its {rounds} rounds."
            if unchanged == len(rows) < rounds:
                evidence += " The run does not hold what it sent in the others."
                yield Sign(client=client, kind="unproven", evidence=evidence, no_training=True)
            else:
                always = unchanged == rounds
                yield Sign(
                    client=client, kind="no-update", evidence=evidence, no_training=always, unchanged=always
                )


def examine(sample: Sample) -> dict[int, list[Novelty]]:
    """Some updates of each client that sent any, in order."""
    examined = {}
    for client, rows in sample.sent.items() if sample.width >= FEWEST_PARAMETERS else ():
        rounds, found = list(rows), {}
        for most in (_GLANCE, _EXAMINED) if rounds else ():
            places = evenly_spaced(len(rounds), most).tolist()
            found |= {at: novelty(sample, client, rounds[at]) for at in places if at not in found}
            examined[client] = updates = [found[at] for at in places]
            if _matches_others(updates, len(rounds)) and not any(u.is_echo_like for u in updates):
                break
    return examined


def verdicts(sample: Sample, examined: dict[int, list[Novelty]]) -> dict[int, Verdict]:
    """The clients that fail the test."""
    if not examined:
        return {}
    trained = {c: _matches_others(updates, len(sample.sent[c])) for c, updates in examined.items()}
    # With tiny steps, what is new in an honest update is lost in rounding as well.
    news_shows = median(median(update.size for update in updates) for updates in examined.values()) > 30
    found: dict[int, Verdict] = {}
    for client, updates in examined.items():
        echoes = [update for update in updates if update.is_echo_like]
        if trained[client]:
            if sample.width >= _ROOMY and _is_habit(echoes, updates) and _only_reshapes(echoes, updates):
                found[client] = "echo"
        elif _is_habit(echoes, updates) or all(u.is_echo_like and u.size <= 1 for u in updates):
            found[client] = "echo"
        elif sample.width >= _ROOMY:
            if any(update.whole.directions or update.by_layer.directions for update in updates):
                found[client] = "unproven"
        elif news_shows and _is_habit([u for u in updates if u.is_echo_like or u.size <= 1], updates):
            found[client] = "unproven"
    if sample.solos and "unproven" in found.values():
        for client in _noisy_alone(sample, someone_shows=any(trained.values())):
            if found.get(client) == "unproven":
                del found[client]
    return found


def _matches_others(updates: Sequence[Novelty], sent: int) -> bool:
    return _beats_chance([u.whole for u in updates], sent) or _beats_chance(
        [u.by_layer for u in updates], sent
    )


def _beats_chance(matches: Sequence[Match], sent: int) -> bool:
    """Whether the first so many together do. The bar rises with the tries, from 2.5 deviations to 3.4."""
    sums = np.cumsum([found.deviations for found in matches if found.directions])
    return bool((sums / np.sqrt(1 + np.arange(len(sums))) > 2 + min(sent, _EXAMINED) ** 0.5 / 2).any())


def _is_habit(some: Sequence[Novelty], updates: Sequence[Novelty]) -> bool:
    return len(some) >= _HABIT and 2 * len(some) > len(updates)


def _only_reshapes(echoes: Sequence[Novelty], updates: Sequence[Novelty]) -> bool:
    """Whether a client that beats chance has trained just once, or rescales or clips what it echoes.

    Such an echo keeps a gradient's shape, so a little of it matches. The more is echoed, the more has to.
    """
    if not all(update.size <= 1 or update.whole.directions >= _HABIT for update in echoes):
        return False  # too little to compare with
    return not _beats_chance([update.whole for update in echoes], len(echoes)) or not any(
        _beats_chance([update.whole], len(updates))
        and update.whole.excess > update.echoed**3 * min(1, update.whole.directions / 16) / 4
        for update in updates
    )


def _noisy_alone(sample: Sample, someone_shows: bool) -> list[int]:
    """Clients whose solo run shows training under so much noise that single updates could not show it.

    One that is as clear as the others' excuses nothing: its client may have worked only there.
    """
    known = basis(np.stack([np.ones_like(sample.models[0]), sample.models[0]]))
    solos = {client: without(solo, known) for client, solo in sample.solos.items()}
    first = [(c, without(sample[[rows[0]]][0], known)) for c, rows in sample.sent.items() if 0 in rows]
    excess, shown = {}, []
    for client, solo in solos.items():
        others = [vector for other, vector in [*solos.items(), *first] if other != client]
        theirs = np.reshape(others[: max(3, min(32, sample.width // 16))], (-1, len(solo)))
        both = match(solo, theirs), match_by_layer(solo, theirs, sample.layers)
        excess[client] = both[0].excess
        shown += [client] * any(_beats_chance([found], 1) for found in both)
    usual = median(excess.values())
    return [client for client in shown if not someone_shows or excess[client] < _FAINT * usual]


def _evidence(
    verdict: Verdict, client: int, examined: dict[int, list[Novelty]], rounds: int, sent: int
) -> str:
    def figure(updates: Sequence[Novelty]) -> float:
        return max(0, fmean((u.whole if u.whole.directions else u.by_layer).excess for u in updates))

    updates = examined[client]
    echoes = [update for update in updates if update.is_echo_like]
    others = [figure(theirs) for other, theirs in examined.items() if other != client]
    own = figure(echoes if verdict == "echo" else updates)
    matches = f"{own:.1%} matches what other members found, where noise gives 0%"
    matches += f" and the others typically reach {median(others):.1%}." if others else "."
    if verdict == "unproven":
        return (
            f"sent updates in which no training can be seen. Of what was new in them, {matches} "
            "It may have no data, or strong privacy noise may hide its work."
        )
    checked = f"its {rounds} rounds" if len(updates) == sent else f"the {len(updates)} rounds checked"
    return (
        f"echoed earlier global steps in {len(echoes)} of {checked}: changes that the server had already "
        f"sent out make up {median(update.echoed for update in echoes):.0%} of each update. "
        + (f"Of the rest, {matches}" if any(u.size > 1 for u in echoes) else "Nothing in them is new.")
    )
