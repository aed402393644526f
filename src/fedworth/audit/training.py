"""The test of training.

A member without data can send only a mix of what it has seen, and noise. So take out what it has
seen. Training leaves something that matches the other members' updates. Noise matches only by chance.
"""

from collections.abc import Iterator, Sequence
from statistics import fmean, median
from typing import Literal

import numpy as np

from fedworth.audit.matching import beats_chance, match, match_by_layer
from fedworth.audit.novelty import Novelty, novelty
from fedworth.audit.sample import Sample
from fedworth.results import Sign
from fedworth.updates import History
from fedworth.updates.rounds import evenly_spaced, sent_rows

_GLANCE, _EXAMINED = 3, 8  # updates of each client: at first, and if those leave a doubt
_FAINT = 0.2  # of a squared length

Verdict = Literal["echo", "unproven"]


def training_signs(history: History, sample: Sample) -> Iterator[Sign]:
    examined = examine(sample)
    doubts, sent = verdicts(sample, examined), sent_rows(history.rounds)
    attended = history.run.weights_by_client()
    for place, rows in sent.items():
        client, unchanged = history.clients[place], len(rows) - len(sample.sent[place])
        if kind := doubts.get(place):
            evidence = _evidence(kind, place, examined, len(rows), len(sample.sent[place]))
            noisy = kind == "unproven" and is_noisy_throughout(sample, place, examined[place])
            evidence += " Its solo run is just as noisy, so only that run's score can speak for it." * noisy
            yield Sign(client=client, kind=kind, evidence=evidence, no_training=True, noisy_solo=noisy)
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
    for client, rows in sample.sent.items() if sample.can_be_judged else ():
        rounds, found = list(rows), dict[int, Novelty]()
        for most in (_GLANCE, _EXAMINED if sample.is_roomy else 4 * _EXAMINED) if rounds else ():
            places = evenly_spaced(len(rounds), most).tolist()
            found |= {at: novelty(sample, client, rounds[at]) for at in places if at not in found}
            examined[client] = updates = [found[at] for at in places]
            if _matches_others(updates, len(rounds)) and not any(u.is_echo_like for u in updates):
                break
    return examined


def verdicts(sample: Sample, examined: dict[int, list[Novelty]]) -> dict[int, Verdict]:
    """The clients that fail the test."""
    sizes = [median(update.size for update in updates) for updates in examined.values()]
    # With tiny steps, what is new in honest updates is lost in rounding as well.
    news_shows = bool(sizes) and median(sizes) > 30
    failed = [
        client
        for client, updates in examined.items()
        if (
            _fails(updates, len(sample.sent[client]), news_shows)
            if sample.is_roomy
            else _fails_in_small_model(updates, news_shows)
        )
    ]
    found: dict[int, Verdict] = {}
    for client in failed:
        updates = examined[client]
        if _mostly([u.is_echo_like for u in updates]) or all(u.is_echo_like and u.size <= 1 for u in updates):
            found[client] = "echo"
        else:
            found[client] = "unproven"
    return found


def _fails(updates: Sequence[Novelty], sent: int, news_shows: bool) -> bool:
    if _matches_others(updates, sent):
        return _mostly([update.is_echo_like for update in updates]) and _only_reshapes(updates)
    # A client whose classes nobody else holds matches nobody, but a gradient's rows match each other.
    if beats_chance([updates[0].within], 4):
        return _mostly([u.is_echo_like or (news_shows and u.size <= 1) for u in updates], least=1)
    return any(u.whole.directions or u.by_layer.directions or u.size <= 1 for u in updates)


def _fails_in_small_model(updates: Sequence[Novelty], news_shows: bool) -> bool:
    """Here an honest client can miss the bar, so it must also send nothing new, or never keep a course."""
    stale = [update.size <= 1 and not update.is_signs for update in updates]
    astray = [bool(update.whole.directions) and not update.keeps_its_course for update in updates]
    return not _matches_others(updates, 1) and (
        all(stale) or (news_shows and _mostly(stale)) or _mostly(astray, least=7)
    )


def _matches_others(updates: Sequence[Novelty], tries: int) -> bool:
    whole, by_layer = [u.whole for u in updates], [u.by_layer for u in updates]
    return beats_chance(whole, tries) or beats_chance(by_layer, tries)


def _mostly(flags: Sequence[bool], least: int = 3) -> bool:
    return sum(flags) >= least and 2 * sum(flags) > len(flags)


def _only_reshapes(updates: Sequence[Novelty]) -> bool:
    """Whether a client that beats chance has trained just once, or rescales or clips what it echoes.

    Such an echo keeps a gradient's shape, so a little of it matches. The more is echoed, the more has to.
    """
    echoes = [update for update in updates if update.is_echo_like]
    if not all(update.size <= 1 or update.whole.directions > 2 for update in echoes):
        return False  # too little to compare with
    return not beats_chance([update.whole for update in echoes], len(echoes)) or not any(
        beats_chance([update.whole], len(updates))
        and update.whole.excess > update.echoed**3 * min(1, update.whole.directions / 16) / 4
        for update in updates
    )


def is_noisy_throughout(sample: Sample, client: int, updates: Sequence[Novelty]) -> bool:
    """Whether a client's updates are fresh noise and its solo run no clearer, as under strong privacy.

    A solo run that keeps to its layers' main directions, or resembles the others, explains nothing:
    its client may have worked only there.
    """
    if client not in sample.solos or not sample.is_roomy:
        return False
    solo, first = sample.solos[client], sample[list(sample.sent[client].values())[:1]][0]
    others = np.reshape([s for c, s in sample.solos.items() if c != client][:8], (-1, len(solo)))
    alone, sent = (match_by_layer(vector, vector[None], sample.layers).excess for vector in (solo, first))
    return (
        alone < sent + (1 - sent) * _FAINT
        and match(solo, others).excess < _FAINT
        and median(max(update.echoed, update.repeated) for update in updates) < _FAINT
    )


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
    checked = f"its {rounds} rounds" if len(updates) == sent else f"the {len(updates)} rounds checked"
    stale = [update.size <= 1 for update in updates]
    if verdict == "unproven" and _mostly(stale, least=1):
        return (
            f"sent nothing new in {sum(stale)} of {checked}, only a mix of its own earlier updates and what "
            f"the server had sent out. Over all its updates, {matches}"
        )
    if verdict == "unproven":
        return (
            f"sent updates in which no training can be seen. Of what was new in them, {matches} "
            "It may have no data, or strong privacy noise may hide its work."
        )
    return (
        f"echoed earlier global steps in {len(echoes)} of {checked}: changes that the server had already "
        f"sent out make up {median(update.echoed for update in echoes):.0%} of each update. "
        + (f"Of the rest, {matches}" if any(u.size > 1 for u in echoes) else "Nothing in them is new.")
    )
