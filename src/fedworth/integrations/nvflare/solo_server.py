"""A server for a federation of one: a copy of the job's controller, cut off from the job."""

import copy
import re
from contextlib import suppress
from types import ModuleType, SimpleNamespace
from typing import Any

from nvflare.apis.fl_context import FLContext, FLContextManager
from nvflare.app_common.abstract.fl_model import FLModel
from nvflare.app_common.abstract.model import ModelLearnableKey, make_model_learnable
from nvflare.app_common.app_constant import AlgorithmConstants, AppConstants
from nvflare.app_common.utils.fl_model_utils import FLModelUtils

from fedworth.integrations.nvflare.fedworth_restart import SOLO
from fedworth.integrations.nvflare.messages import copied, like, loaded
from fedworth.integrations.nvflare.rules import kinds, optimised_module
from fedworth.run.states import State, as_tensor

_LIVE = ("communicator", "engine", "_engine", "persistor", "abort_signal")


class SoloServer:
    """Takes the steps that `controller` would, with its aggregator, optimiser and schedule.

    Args:
        controller: It must not have taken a step yet. It is never changed.
        first: Its first message, which has whatever the clients need besides a model.
    """

    def __init__(self, controller: Any, first: Any) -> None:
        engine = SimpleNamespace(fire_event=lambda *_: None, get_component=lambda _: None)
        self._context = FLContextManager(engine, "server").new_context()
        self._controller = _detached(controller, self._context)
        self._first = first
        self._model = copy.deepcopy(FLModelUtils.from_shareable(first))
        self._model.current_round = self._model.current_round or 0

    def fresh(self) -> SoloServer:
        return SoloServer(self._controller, self._first)

    def message(self, model: State) -> Any:
        """The next task. A resumed solo run counts its rounds from the start, as a resumed job does."""
        self._model.params = like(self._model.params, model)
        if module := optimised_module(self._controller):
            module.load_state_dict(model, strict=False)
        message = FLModelUtils.to_shareable(self._model)
        message.add_cookie(SOLO, True)
        return message

    def step(self, client: str, result: Any) -> State:
        """The model after the client's reply to that task."""
        reply = FLModelUtils.from_shareable(result)
        if not reply.params:
            raise ValueError("its reply holds no parameters")
        reply.params, meta = loaded(reply.params), self._model.meta
        reply.meta |= {"client_name": client, "props": meta}
        self._controller.current_round = self._model.current_round
        self._context.set_prop(AppConstants.CURRENT_ROUND, self._model.current_round)
        if "ScatterAndGather" in kinds(self._controller):
            self._scatter_and_gather(reply, result)
        else:
            update = getattr(self._controller, "update_model", FLModelUtils.update_model)
            self._model = update(self._model, self._aggregate(reply)) or self._model
        self._model.meta, self._model.metrics = meta | self._model.meta, None
        variates = self._model.meta.get(AlgorithmConstants.SCAFFOLD_CTRL_GLOBAL, {})
        for key, change in loaded(reply.meta.get(AlgorithmConstants.SCAFFOLD_CTRL_DIFF, {})).items():
            variates |= like({key: variates[key]}, {key: as_tensor(variates[key]) + as_tensor(change)})
        self._model.current_round += 1
        return copied(self._model.params)

    def _aggregate(self, reply: Any) -> Any:
        controller = self._controller
        names = kinds(controller)
        aggregator: Any = getattr(controller, "aggregator", None)
        if "FedAvgLR" in names:
            return controller.newton_raphson_aggregator_fn([reply])
        # A rule that compares clients may fail on one, whose own model is then the aggregate.
        with suppress(Exception):
            # FedCE would give it the weight 1, and FedCE's clients divide by 1 minus their weight.
            if "ModelAggregator" in kinds(aggregator) and "FedCEModelAggregator" not in kinds(aggregator):
                aggregator.reset_stats()
                aggregator.accept_model(copy.deepcopy(reply))
                return _not_empty(aggregator.aggregate_model())
            if "BaseFedAvg" in names and "FedAvg" not in names:
                return _not_empty(controller.aggregate([copy.deepcopy(reply)]))
        excluded = getattr(controller, "exclude_vars", None)
        params = {key: a for key, a in reply.params.items() if not (excluded and re.search(excluded, key))}
        return FLModel(params_type=reply.params_type, params=params)

    def _scatter_and_gather(self, reply: Any, result: Any) -> None:
        controller, context = self._controller, self._context
        learnable = make_model_learnable(self._model.params, {})
        context.set_prop(AppConstants.GLOBAL_MODEL, learnable)
        aggregate = FLModelUtils.to_shareable(reply)
        aggregate.add_cookie(AppConstants.CONTRIBUTION_ROUND, self._model.current_round)
        aggregate.set_peer_props(result.get_peer_props())
        with suppress(Exception):
            if controller.aggregator.accept(copy.deepcopy(aggregate), context):
                aggregate = controller.aggregator.aggregate(context)
        controller.aggregator.reset(context)
        learnable = controller.shareable_gen.shareable_to_learnable(aggregate, context)
        self._model.params = dict(learnable[ModelLearnableKey.WEIGHTS])


def _not_empty(aggregate: Any) -> Any:
    if not aggregate.params:
        raise ValueError("no aggregate")
    return aggregate


def _detached(controller: Any, context: Any) -> Any:
    """A deep copy that can neither reach the clients nor save a model."""
    memo: dict[int, Any] = {}
    own = {name: part for name, part in vars(controller).items() if not hasattr(part, "__wrapped__")}
    for name, part in own.items():
        if name in _LIVE and part is not None:
            memo[id(part)] = None
        for inner in (part, *getattr(part, "__dict__", {}).values()):
            if isinstance(inner, FLContext):
                memo[id(inner)] = context
    twin = memo[id(controller)] = object.__new__(type(controller))
    vars(twin).update(_copy(own, memo), fl_ctx=context)
    return twin


def _copy(thing: Any, memo: dict[int, Any]) -> Any:
    """`copy.deepcopy`, but what cannot be copied, such as a lock, is shared."""
    with suppress(Exception):
        tried = dict(memo)
        whole = copy.deepcopy(thing, tried)
        memo.update(tried)
        return whole
    if isinstance(thing, dict):
        return {key: _copy(part, memo) for key, part in thing.items()}
    if not getattr(thing, "__dict__", None) or isinstance(thing, ModuleType):
        return thing
    twin = memo[id(thing)] = copy.copy(thing)
    vars(twin).update({name: _copy(part, memo) for name, part in vars(thing).items()})
    return twin
