"""A result beside new scores of its coalitions, compared in money."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from fedworth.clients import Client
from fedworth.estimators import Floats, Plan
from fedworth.estimators.recompute import on_saved_rows, original_plan, rescored, revalued, saved_coalitions
from fedworth.games import RecordedGame
from fedworth.games.predictions import PredictionsBlend
from fedworth.games.roster import Rostered
from fedworth.names import listed
from fedworth.payouts import Payout
from fedworth.payouts.paying import moved_by
from fedworth.results import Result
from fedworth.valuation import with_scores_alone
from fedworth.verification.differences import fail
from fedworth.verification.figures import Pair, differences, margin_pairs

Scored = RecordedGame | PredictionsBlend
MISMATCH = "The result does not match the run"
_MOST_MOVED = 0.001  # of a pot
_MOST_OFF = 0.01  # of the gain, for one coalition, since errors that cancel could still steer the sampling
_ROUNDING = 1e-6  # of a score: float32 sums differ in their last digits


@dataclass(frozen=True)
class _Scores:
    """What was found again, and how far rounding can move each figure."""

    rows: Floats  # the game's, in the order of the result's utilities
    alone: dict[Client, float]
    initial: float
    play: Floats  # of each utility
    play_of_models: float = 0  # of the initial model's and the solo models' scores


def compare_scores(
    result: Result,
    game: Scored,
    members: dict[Client, Client],
    payout: Payout | None,
    shaken_games: Callable[[], Iterable[Scored]],
) -> float:
    """Refuse unless the game gives the result's figures. Return the largest difference in a utility.

    `shaken_games` gives the same game with errors of rounding's size, which show the ties.
    """
    rostered, plan = Rostered(game, members), original_plan(result)
    scores, non_finite = rescored(result, plan, on_saved_rows(result, rostered))
    if set(non_finite) != set(result.non_finite):
        fail(MISMATCH, ["it lists other coalitions without a finite score"])
    rows, saved = np.array(list(scores.values())), np.array(list(result.utilities.values()))
    alone, initial = _alone(result, game, members), float(game.initial[0])
    found = _Scores(rows, alone, initial, _ROUNDING * np.abs(rows[:, 0]))
    # Ties cost two more rounds of scoring, so they are looked for only where something is to explain.
    if _differences(result, plan, found, rostered, payout):
        differing, play, of_models = np.abs(saved - rows[:, 0]) > found.play, found.play.copy(), 0.0
        coalitions = saved_coalitions(result)[differing]
        for shaken in shaken_games():
            again = on_saved_rows(result, Rostered(shaken, members))
            moved = [
                again(coalitions[at : at + again.batch]) for at in range(0, len(coalitions), again.batch)
            ]
            play[differing] += np.nan_to_num(np.abs(np.concatenate([[], *moved]) - rows[differing, 0]))
            gaps = [abs(score - alone.get(m, score)) for m, score in _alone(result, shaken, members).items()]
            of_models += max([*gaps, abs(float(shaken.initial[0]) - initial)])
        found = _Scores(rows, alone, initial, play, of_models)
        fail(MISMATCH, _differences(result, plan, found, rostered, payout))
    return float(np.abs(saved - rows[:, 0]).max())


def _alone(result: Result, game: Scored, members: dict[Client, Client]) -> dict[Client, float]:
    blank = tuple(member.model_copy(update={"alone": None}) for member in result.members)
    return with_scores_alone(result.model_copy(update={"members": blank}), game, members).alone


def _differences(
    result: Result, plan: Plan, found: _Scores, game: Rostered, payout: Payout | None
) -> list[str]:
    # Each saved utility is believed as far as ties can explain it.
    saved, scored, rows = np.array(list(result.utilities.values())), found.rows[:, 0], found.rows.copy()
    rows[:, 0] = saved.clip(scored - found.play, scored + found.play)
    again = revalued(result, plan, dict(zip(result.utilities, rows, strict=True)), game)
    values = np.array(list(again.values.values()))
    pot = max(values.clip(0).sum(), -values.clip(None, 0).sum(), abs(again.everyone - again.nobody))
    pot = pot or _ROUNDING
    errors = np.array(list(result.values.values())) - values
    moved = max(np.abs(errors).sum() / 2, np.abs(errors).max()) / pot
    if payout and moved <= _MOST_MOVED:  # a cap or an exclusion can magnify a small error
        moved = max(moved, moved_by(payout, again.values))
    wrong = [
        f"the coalition {_named(game.clients, name)} is said to score {said:.6g}, and scores {score:.6g}"
        for name, said, score, believed in zip(result.utilities, saved, scored, rows[:, 0], strict=True)
        if abs(said - believed) > _MOST_OFF * pot
    ]
    if moved > _MOST_MOVED:
        gainer = game.clients[errors.argmax()]
        wrong.insert(0, f"its utilities move {moved:.2%} of a pot, and lean most towards {gainer!r}")
    # A row that turned also moves the figures that rest on the folds and the classes.
    allowed = _MOST_MOVED * pot + 3 * max(np.abs(rows[:, 0] - scored).max(), found.play_of_models)
    return wrong or differences(_other_figures(result, again, found, allowed), "the run gives")


def _other_figures(result: Result, again: Result, found: _Scores, allowed: float) -> Iterator[Pair]:
    yield from margin_pairs(result, again, "test_set", allowed)
    yield from margin_pairs(result, again, "sampling", allowed)
    if not result.is_first_format and result.evaluator != "predictions":
        yield "the initial model's score", result.initial, found.initial, allowed
    for saved, due in zip(result.members, again.members, strict=True):
        yield f"the score of {saved.client!r} alone", saved.alone, found.alone.get(saved.client), allowed
        for kind in ("class", "site", "round"):
            said, parts = getattr(saved, f"by_{kind}"), getattr(due, f"by_{kind}")
            for key in said | parts:
                yield f"the value of {saved.client!r} in {kind} {key}", said.get(key), parts.get(key), allowed


def _named(members: tuple[Client, ...], coalition: str) -> str:
    names = [repr(member) for place, member in enumerate(members) if int(coalition, 16) >> place & 1]
    return f"[{listed(names, 8)}]"
