"""Wrapping the two methods of a strategy that see the models."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from flwr.common import parameters_to_ndarrays

from fedworth.errors import FedworthError, refusing
from fedworth.integrations.arrays import named
from fedworth.integrations.flower.names import DECLARED, Names
from fedworth.integrations.flower.rules import setting
from fedworth.integrations.live import SECRET, LiveRecording, unsupported
from fedworth.run.servers import FedAdam
from fedworth.run.states import State

NEEDS_KEYS = "Pass keys=model.state_dict(), or the names of the arrays in the order that clients send them."


@dataclass(frozen=True)
class _Reply:
    node: object
    declared: object
    weight: float
    model: State


class _Hooks:
    def __init__(self, strategy: Any, recording: LiveRecording, keys: list[str] | None) -> None:
        self.strategy, self.recording, self.keys = strategy, recording, keys
        self.names = Names(recording.log)

    def state(self, model: Any) -> State:
        raise NotImplementedError

    def replies(self, results: list[Any]) -> list[_Reply]:
        raise NotImplementedError

    def is_fresh(self, server_round: int) -> bool:
        """A restarted strategy has no momentum, unless the user restored it."""
        restored = setting(self.strategy, "m_t") or setting(self.strategy, "momentum_vector")
        return not self.recording.added and not restored

    def sending(self, model: Any) -> None:
        if not self.recording.begun:
            with refusing("Cannot record this model", TypeError, ValueError):
                self.recording.begin(self.state(model))
        elif not self.recording.failure:
            with self.recording.guarded():
                self.recording.check_sent(self.state(model))

    def learn(self, grid: Any) -> None:
        if grid is not None and not self.recording.failure:
            with self.recording.guarded():
                self.names.learn(grid)

    def aggregating(self, aggregate: Any, server_round: int, results: list[Any], *rest: Any) -> Any:
        recording, replies, is_fresh = self.recording, [], False
        recording.remind()
        if not recording.failure:
            with recording.guarded():
                if not recording.begun:
                    raise FedworthError("The strategy aggregated a round that it had not configured.")
                # Read first: a strategy may rewrite the replies in place.
                replies, is_fresh = self.replies(results), self.is_fresh(server_round)
        self.tidy(results)
        outcome = aggregate(server_round, results, *rest)
        if not recording.failure:
            with recording.guarded():
                model = outcome[0]
                replies = [] if model is None else replies
                names = self.names.of({reply.node: reply.declared for reply in replies}, recording.proven)
                if len(names) < len(replies):
                    raise FedworthError("A node replied twice in one round.")
                counts_rounds = (
                    isinstance(recording.server, FedAdam) and recording.server.correction == "flower"
                )
                recording.add_round(
                    {names[reply.node][0]: reply.model for reply in replies},
                    {names[reply.node][0]: reply.weight for reply in replies},
                    None if model is None else self.state(model),
                    [name for name, is_proven in names.values() if is_proven],
                    is_fresh,
                    server_round - 1 if counts_rounds else None,
                )
        return outcome

    def tidy(self, results: list[Any]) -> None:
        """Take out what `declare_name` put in, where the strategy could trip over it."""


class MessageHooks(_Hooks):
    """For `flwr.serverapp.strategy`."""

    def __init__(self, strategy: Any, recording: LiveRecording, keys: list[str] | None) -> None:
        super().__init__(strategy, recording, keys)
        self._configure, strategy.configure_train = strategy.configure_train, self.configure_train
        self._aggregate, strategy.aggregate_train = strategy.aggregate_train, self.aggregate_train

    def configure_train(self, server_round: int, arrays: Any, config: Any, grid: Any) -> Any:
        self.sending(arrays)
        messages = list(self._configure(server_round, arrays, config, grid))
        self.learn(grid)
        return messages

    def aggregate_train(self, server_round: int, replies: Iterable[Any]) -> Any:
        return self.aggregating(self._aggregate, server_round, list(replies))

    def state(self, model: Any) -> State:
        return named({key: array.numpy() for key, array in model.items()}, self.keys, NEEDS_KEYS)

    def replies(self, results: list[Any]) -> list[_Reply]:
        weighted_by, found = setting(self.strategy, "weighted_by_key", "num-examples"), []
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
            declared = content.config_records.get(DECLARED, {}).get("name")
            found.append(_Reply(node, declared, weights[0], self.state(models[0])))
        return found


class LegacyHooks(_Hooks):
    """For `flwr.server.strategy`."""

    def __init__(self, strategy: Any, recording: LiveRecording, keys: list[str] | None) -> None:
        super().__init__(strategy, recording, keys)
        self._configure, strategy.configure_fit = strategy.configure_fit, self.configure_fit
        self._aggregate, strategy.aggregate_fit = strategy.aggregate_fit, self.aggregate_fit

    def configure_fit(self, server_round: int, parameters: Any, client_manager: Any) -> Any:
        self.sending(parameters)
        instructions = self._configure(server_round, parameters, client_manager)
        self.learn(next((getattr(proxy, "grid", None) for proxy, _ in instructions), None))
        return instructions

    def aggregate_fit(self, server_round: int, results: list[Any], failures: list[Any]) -> Any:
        return self.aggregating(self._aggregate, server_round, results, failures)

    def state(self, model: Any) -> State:
        arrays = parameters_to_ndarrays(model)
        return named({str(place): array for place, array in enumerate(arrays)}, self.keys, NEEDS_KEYS)

    def is_fresh(self, server_round: int) -> bool:
        forgets = server_round == 1 and self.recording.server.name == "fedavgm"
        return forgets or super().is_fresh(server_round)

    def replies(self, results: list[Any]) -> list[_Reply]:
        # SecAgg+ hands the strategy the one sum that it unmasked, as every client's model.
        if len(results) > 1 and len({id(result.parameters) for _, result in results}) == 1:
            raise unsupported("SecAgg", SECRET)
        return [
            _Reply(
                getattr(proxy, "node_id", proxy.cid),
                result.metrics.get(DECLARED),
                result.num_examples,
                self.state(result.parameters),
            )
            for proxy, result in results
        ]

    def tidy(self, results: list[Any]) -> None:
        for _, result in results:
            result.metrics.pop(DECLARED, None)
