"""Flower's two APIs, behind the few things that recording needs of them."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

from flwr.app import ConfigRecord, Message, MessageType, RecordDict
from flwr.common import Code, FitIns, ndarrays_to_parameters, parameters_to_ndarrays
from flwr.compat.common.recorddict_compat import fitins_to_recorddict, recorddict_to_fitres

from fedworth.errors import FedworthError
from fedworth.integrations.arrays import named
from fedworth.integrations.flower.messages import exchange
from fedworth.integrations.flower.mods import DECLARED, SOLO
from fedworth.integrations.flower.notes import Notes
from fedworth.run.states import State

NEEDS_KEYS = "Pass keys=model.state_dict(), or the names of the arrays in the order that clients send them."
_THREADS = 64


@dataclass(frozen=True)
class Reply:
    node: object
    declared: object
    weight: float
    model: State


class Api(ABC):
    """A `link` is the grid or the client manager, and `orders` are what a strategy configures."""

    def __init__(self, notes: Notes, keys: list[str] | None) -> None:
        self.notes, self.keys = notes, keys

    def state(self, model: Any) -> State:
        return named(self.arrays(model), self.keys, NEEDS_KEYS)

    def wire_keys(self, model: Any) -> dict[str, str]:
        arrays = self.arrays(model)
        names = list(named(arrays, self.keys, NEEDS_KEYS))
        if names != list(arrays):  # they were numbered, and are named in the order of their numbers
            return dict(zip(sorted(arrays, key=lambda key: (len(key), key)), names, strict=True))
        return dict(zip(arrays, names, strict=True))

    @abstractmethod
    def arrays(self, model: Any) -> dict[str, Any]: ...

    @abstractmethod
    def nodes(self, link: Any) -> list[Any]:
        """Those that are connected."""

    @abstractmethod
    def grid(self, link: Any) -> Any:
        """None on a server from before SuperLink."""

    @abstractmethod
    def recipes(self, orders: list[Any]) -> dict[Any, Any]:
        """A copy of what each node is told, besides the model."""

    @abstractmethod
    def config(self, recipe: Any) -> Any: ...

    @abstractmethod
    def train(
        self, link: Any, number: int, tasks: dict[Any, tuple[Any, State]], timeout: float | None
    ) -> dict[Any, Reply | Exception]:
        """A solo round, from each node's recipe and model."""

    @abstractmethod
    def replies(self, results: list[Any]) -> list[Reply]: ...

    def is_masked(self, results: list[Any]) -> bool:
        return False

    def tidy(self, results: list[Any]) -> None:  # noqa: B027
        """Take out what `declare_name` put in, where the strategy could trip over it."""

    def renew(self, orders: list[Any], now: float) -> None:  # noqa: B027
        """Keep orders from expiring while they wait for a solo run."""


class MessageApi(Api):
    """`flwr.serverapp.strategy`"""

    def arrays(self, model: Any) -> dict[str, Any]:
        return {key: array.numpy() for key, array in model.items()}

    def nodes(self, link: Any) -> list[Any]:
        return list(link.get_node_ids())

    def grid(self, link: Any) -> Any:
        return link

    def recipes(self, orders: list[Any]) -> dict[Any, Any]:
        recipes = {}
        for message in orders:
            keys = list(message.content.array_records)
            key = keys[0] if len(keys) == 1 else self.notes.arrayrecord_key
            rest = {name: record for name, record in message.content.items() if name != key}
            recipes[message.metadata.dst_node_id] = (message.metadata.message_type, key, rest)
        return deepcopy(recipes)

    def config(self, recipe: Any) -> Any:
        return recipe[2].get(self.notes.configrecord_key, ConfigRecord())

    def train(
        self, link: Any, number: int, tasks: dict[Any, tuple[Any, State]], timeout: float | None
    ) -> dict[Any, Reply | Exception]:
        messages = []
        for node, ((kind, key, rest), model) in tasks.items():
            content = RecordDict({key: self.notes.arrays(model), **deepcopy(rest)})
            messages.append(Message(content, node, kind, group_id=f"{SOLO}{number}"))
        return _ask(link, messages, timeout, lambda reply: self.replies([reply])[0])

    def replies(self, results: list[Any]) -> list[Reply]:
        weighted_by, found = self.notes.weighted_by_key, []
        for message in (message for message in results if not message.has_error()):
            node, content = message.metadata.src_node_id, message.content
            weights = [
                record[weighted_by] for record in content.metric_records.values() if weighted_by in record
            ]
            models = list(content.array_records.values())
            if len(weights) != 1 or len(models) != 1:
                raise FedworthError(
                    f"The reply of node {node} must hold one ArrayRecord and one metric {weighted_by!r}."
                )
            found.append(Reply(node, declared_in(content), weights[0], self.state(models[0])))
        return found

    def renew(self, orders: list[Any], now: float) -> None:
        for message in orders:
            message.metadata.created_at = now


class LegacyApi(Api):
    """`flwr.server.strategy`"""

    def arrays(self, model: Any) -> dict[str, Any]:
        return {str(place): array for place, array in enumerate(parameters_to_ndarrays(model))}

    def nodes(self, link: Any) -> list[Any]:
        return list(_proxies(link))

    def grid(self, link: Any) -> Any:
        return next((getattr(proxy, "grid", None) for proxy in _proxies(link).values()), None)

    def recipes(self, orders: list[Any]) -> dict[Any, Any]:
        return {_node(proxy): dict(instruction.config) for proxy, instruction in orders}

    def config(self, recipe: Any) -> Any:
        return recipe

    def train(
        self, link: Any, number: int, tasks: dict[Any, tuple[Any, State]], timeout: float | None
    ) -> dict[Any, Reply | Exception]:
        group = f"{SOLO}{number}"

        def order(node: Any) -> FitIns:
            config, model = tasks[node]
            return FitIns(ndarrays_to_parameters(self.notes.arrays(model).to_numpy_ndarrays()), dict(config))

        def read(message: Message) -> Reply:
            result = recorddict_to_fitres(message.content, keep_input=True)
            return self._reply(message.metadata.src_node_id, _succeeded(result))

        # A proxy on a grid would wait for ever for a node that has left.
        if (grid := self.grid(link)) is not None:
            contents = {node: fitins_to_recorddict(order(node), keep_input=True) for node in tasks}
            messages = [Message(contents[node], node, MessageType.TRAIN, group_id=group) for node in tasks]
            return _ask(grid, messages, timeout, read)
        proxies = _proxies(link)

        def fit(node: Any) -> Reply | Exception:
            try:
                if node not in proxies:
                    raise ConnectionError("it has disconnected")
                return self._reply(node, _succeeded(proxies[node].fit(order(node), timeout, group)))
            except Exception as error:  # whatever one client sends, the others go on
                return error

        with ThreadPoolExecutor(_THREADS) as pool:
            return dict(zip(tasks, pool.map(fit, tasks), strict=True))

    def replies(self, results: list[Any]) -> list[Reply]:
        return [self._reply(_node(proxy), result) for proxy, result in results]

    def is_masked(self, results: list[Any]) -> bool:
        """SecAgg+ hands the strategy the one mean that it unmasked, as every client's model."""
        return len(results) > 1 and len({id(result.parameters) for _, result in results}) == 1

    def tidy(self, results: list[Any]) -> None:
        for _, result in results:
            result.metrics.pop(DECLARED, None)

    def _reply(self, node: object, result: Any) -> Reply:
        return Reply(node, result.metrics.get(DECLARED), result.num_examples, self.state(result.parameters))


def declared_in(content: RecordDict) -> object:
    return content.config_records.get(DECLARED, {}).get("name")


def _ask(
    grid: Any, messages: list[Message], timeout: float | None, read: Callable[[Message], Reply]
) -> dict[Any, Reply | Exception]:
    """Each node's reply to its one message, or why it gave none."""
    nodes = [message.metadata.dst_node_id for message in messages]
    replies: dict[Any, Reply | Exception] = dict.fromkeys(nodes, TimeoutError("no reply"))
    for message in exchange(grid, messages, timeout):
        if (node := message.metadata.src_node_id) in replies:
            try:
                replies[node] = RuntimeError(message.error.reason) if message.has_error() else read(message)
            except Exception as error:  # whatever one client sends, the others go on
                replies[node] = error
    return replies


def _succeeded(result: Any) -> Any:
    if result.status.code != Code.OK:
        raise RuntimeError(result.status.message)
    return result


def _node(proxy: Any) -> Any:
    return getattr(proxy, "node_id", proxy.cid)


def _proxies(manager: Any) -> dict[Any, Any]:
    return {_node(proxy): proxy for proxy in list(manager.all().values())}
