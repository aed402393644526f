"""Solo runs, through the clients' own training code."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

from fedworth.integrations.flower.apis import Api, Reply
from fedworth.integrations.flower.names import Names
from fedworth.integrations.live import LiveRecording
from fedworth.integrations.solo_runs import keeping_random_state, train_alone
from fedworth.run import Run
from fedworth.run.servers import ServerRule
from fedworth.run.states import State


class SoloRuns:
    def __init__(
        self,
        api: Api,
        recording: LiveRecording,
        names: Names,
        rule: ServerRule,
        rounds: int,
        timeout: float | None,
    ) -> None:
        self._api, self._recording, self._names = api, recording, names
        self._rule, self.rounds, self._timeout = rule, rounds, timeout
        self._recipes: list[dict[Any, Any]] = []  # for each round and node
        self._asked: set[object] = set()
        self.errors: list[Exception] = []  # of the nodes that gave no model at all

    def rehearse(self, configure: Callable[[], Callable[[int], Any]]) -> None:
        """Have a copy of the strategy configure every round, which shows any schedule in its configs."""
        try:
            with keeping_random_state():
                round_ = configure()
                recipes = [self._api.recipes(list(round_(n))) for n in range(1, self.rounds + 1)]
            self._recipes = recipes if all(recipes) else []
        except Exception as error:  # the strategy is the user's code
            self._recording.log.warning(
                "fedworth: a copy of the strategy could not configure the rounds (%r), so every solo round "
                "has the config of the first.",
                error,
            )

    def take_recipe(self, orders: list[Any]) -> None:
        """Failing a rehearsal, the first real round stands for all."""
        if self._recipes or not orders:
            return
        for number in range(1, self.rounds + 1):
            self._recipes.append(self._api.recipes(orders))
            for config in map(self._api.config, self._recipes[-1].values()):
                if "server-round" in config:
                    config["server-round"] = number

    def train_newcomers(self, link: Any, rounds: int) -> None:
        """Each connected node that has not been asked trains alone for the `rounds` that are left."""
        recording, rounds = self._recording, min(rounds, len(self._recipes))
        new = [node for node in self._api.nodes(link) if node not in self._asked]
        if rounds < 1 or not new:
            return
        self._asked.update(new)
        new = [node for node in new if self._names.last(node) not in recording.joined]
        first = self._first_round(link, new)
        declared = {node: reply.declared for node, reply in first.items()}
        names = self._names.of(declared, recording.proven, recording.joined)
        nodes = {name: node for node, (name, _) in names.items()}

        def train(number: int, models: dict[str, State]) -> dict[str, State | Exception]:
            asked = {nodes[name]: model for name, model in models.items()}
            replies = {node: first.pop(node) for node in asked if number == 1 and node in first}
            rest = {node: model for node, model in asked.items() if node not in replies}
            return {
                names[node][0]: reply.model if isinstance(reply, Reply) else reply
                for node, reply in (replies | self._train(link, number, rest)).items()
            }

        train_alone(recording, nodes, rounds, train, self._rule)

    def _first_round(self, link: Any, nodes: list[Any]) -> dict[Any, Reply]:
        """A node's name comes only with a reply, so all begin as if they had no solo run yet."""
        recording, replies = self._recording, dict[Any, Reply]()
        models = dict.fromkeys(nodes, Run(recording.path).initial() | recording.masks) if nodes else {}
        for is_last_try in (False, True):
            for node, reply in self._train(link, 1, models).items():
                if isinstance(reply, Reply):
                    replies[node] = reply
                    del models[node]
                elif is_last_try:
                    self.errors.append(reply)
                    recording.log.error(
                        "fedworth: NODE %s HAS NO SOLO RUN. It gave no model: %s", node, reply
                    )
        return replies

    def _train(self, link: Any, number: int, models: dict[Any, State]) -> dict[Any, Reply | Exception]:
        recipes = self._recipes[number - 1]
        usual = next(iter(recipes.values()))  # for a node that the strategy did not sample
        tasks = {node: (recipes.get(node, usual), model) for node, model in models.items()}
        return self._api.train(link, number, tasks, self._timeout) if tasks else {}


def rehearsal(strategy: Any, method: str, arguments: tuple[Any, ...]) -> Callable[[int], Any]:
    """`arguments` follow the round's number, and the last is the grid or the client manager."""
    strategy, own = deepcopy((strategy, arguments[:-1]))
    return lambda number: getattr(strategy, method)(number, *own, arguments[-1])
