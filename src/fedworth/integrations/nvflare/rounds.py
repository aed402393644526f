"""One round, pieced together from what its events show."""

import math
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any

from nvflare.apis.dxo import DataKind, MetaKey, from_shareable
from nvflare.apis.fl_constant import ServerCommandKey
from nvflare.app_common.abstract.fl_model import FLModel
from nvflare.app_common.app_constant import AppConstants

from fedworth.errors import FedworthError
from fedworth.integrations.arrays import plus
from fedworth.integrations.nvflare.messages import copied, holds
from fedworth.run.states import State

_FEDCE_WEIGHTS = "fedce_coef"


class OpenRound:
    def __init__(self) -> None:
        self.sent: State | None = None
        self.is_over = False  # the controller has started another
        self.weights: dict[str, float] = {}
        self.verified: set[str] = set()  # the clients whose names the server took from their tokens
        self._claims: dict[str, str] = {}  # the name that a reply gave, and its sender's
        self._models: dict[str, State] = {}
        self._averaged: set[str] | None = None  # the keys, once the server has aggregated

    def ends_with(self, params: Mapping[str, Any]) -> bool:
        """Whether this model follows from the round. A controller may send or save the old one again."""
        if self._averaged is not None:
            return True
        sent = self.sent or {}
        return bool(self._models) and not (params.keys() & sent.keys() and holds(params, sent))

    def accept(self, claim: str, result: Any, before: State) -> None:
        """`claim` is the name in the peer context, which the client writes itself."""
        dxo, sender = from_shareable(result), result.get_header(ServerCommandKey.FL_CLIENT)
        if dxo.data_kind == DataKind.METRICS or self._averaged is not None:
            return
        client = sender.name if sender else claim
        if dxo.data_kind not in (DataKind.WEIGHTS, DataKind.WEIGHT_DIFF):
            raise FedworthError(f"Client {client!r} sent a {dxo.data_kind}, not a model or a difference.")
        if client in self._models:
            raise FedworthError(f"Client {client!r} sent a second model before the server aggregated.")
        self._claims[claim] = client
        self.verified |= {client} if sender else set()
        model = copied(dxo.data)
        self._models[client] = plus(before, model) if dxo.data_kind == DataKind.WEIGHT_DIFF else model
        # NVFlare's default, for an aggregator that does not say which weights it used.
        steps = dxo.get_meta_prop(MetaKey.NUM_STEPS_CURRENT_ROUND)
        self.weights[client] = (
            float(steps) if isinstance(steps, Real) and 0 < float(steps) < math.inf else 1.0
        )

    def read_aggregators(self, parts: Iterable[Any]) -> None:
        """Under ScatterAndGather, the weights are in the aggregator, under the names that were claimed."""
        for part in parts:
            for aggregator in getattr(part, "dxo_aggregators", {}).values():
                if history := aggregator.aggregation_helper.get_history():
                    claimed = {entry["contributor_name"]: entry["weight"] for entry in history}
                    self.weights = {self._claims.get(name, name): claimed[name] for name in claimed}

    def read_result(self, result: Any) -> None:
        if not isinstance(result, FLModel):
            self._averaged = set(from_shareable(result).data)
            return
        self._averaged = set(result.params or {})
        if sites := result.meta.get(AppConstants.METRICS_AGGREGATION_INFO, {}).get("site_weights"):
            self.weights = {site["name"]: site["weight"] for site in sites}
        elif learnt := result.meta.get(_FEDCE_WEIGHTS):
            self.weights = {client: learnt[client] for client in self.weights}

    def check_not_waiting(self) -> None:
        if self._averaged is not None:
            raise FedworthError("The workflow aggregated a round, but never showed its new model.")

    def models(self) -> dict[str, State]:
        """What the server averaged: not the keys that it excludes, nor a reply that came too late."""
        keys = self._averaged
        if keys is None:  # a controller of the user's own may aggregate without a word
            keys = {key for model in self._models.values() for key in model}
        for client in self.weights:
            if client not in self._models:
                raise FedworthError(f"The server averaged a model from {client!r} that it never showed.")
            for key in sorted(keys - self._models[client].keys()):
                raise FedworthError(
                    f"Client {client!r} left out {key!r}, which others sent. NVFlare then weights that "
                    "tensor differently from the rest, and a run has one weight for each client."
                )
        return {
            client: {key: tensor for key, tensor in self._models[client].items() if key in keys}
            for client in self.weights
        }
