"""Several client ids as one player."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from fedworth.clients import Client, in_order
from fedworth.estimators import Coalitions, Floats, Game, GameSpec
from fedworth.estimators.game import Windows
from fedworth.policy import Policy


def payees(clients: tuple[Client, ...], policy: Policy) -> dict[Client, Client]:
    """Who is paid for each client. A payee that bears the id of an unlisted client is that client."""
    unlisted: dict[Client, Client] = {
        str(client): client for client in clients if str(client) not in policy.roster
    }
    named = {client: policy.payee(client) for client in clients}
    return {
        client: unlisted.get(payee, payee) if payee != client else client for client, payee in named.items()
    }


class Rostered(Game):
    """`game`, played by payees: a payee's ids join and leave together, so splitting up gains nothing."""

    def __init__(self, game: Game, payees: dict[Client, Client]) -> None:
        self._game, self._payees, self.clients = game, payees, in_order(payees.values())
        places = {payee: place for place, payee in enumerate(self.clients)}
        self._owners = np.array([places[payees[client]] for client in game.clients])
        self.inherit(game)

    def scores(self, coalitions: Coalitions) -> Floats:
        return self._game.scores(np.ascontiguousarray(coalitions[:, self._owners]))

    def sample_rows(self) -> int:
        return self._game.sample_rows()

    def jump(self) -> float:
        return self._game.jump()

    def sampled(self, windows: Windows) -> Rostered:
        first_ids = np.unique(self._owners, return_index=True)[1]
        return Rostered(self._game.sampled(lambda ids: windows(ids[:, first_ids])), self._payees)

    def identity(self) -> str | None:
        identity = self._game.identity()
        return identity and f"{identity} {self._owners.tolist()}"

    def spec(self) -> GameSpec:
        spec = self._game.spec()
        return replace(spec, build=partial(_rebuild, spec, self._payees))


def _rebuild(spec: GameSpec, payees: dict[Client, Client], folder: Path, device: str) -> Rostered:
    return Rostered(spec.build(folder, device), payees)
