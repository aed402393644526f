"""One round, pieced together from what its events show."""

import math
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any

from nvflare.apis.dxo import DataKind, MetaKey, from_shareable
from nvflare.app_common.abstract.fl_model import FLModel
from nvflare.app_common.app_constant import AppConstants

from fedworth.errors import FedworthError
from fedworth.integrations.arrays import plus
from fedworth.run.states import State, as_tensor


def copied(arrays: Mapping[str, Any]) -> State:
    """NVFlare changes models in place, and may have left their tensors on the disk."""
    loaded = ((key, a.materialize() if hasattr(a, "materialize") else a) for key, a in arrays.items())
    return {key: as_tensor(array).clone() for key, array in loaded}


class OpenRound:
    def __init__(self) -> None:
        self.sent: State | None = None
        self.weights: dict[str, float] = {}
        self._models: dict[str, State] = {}
        self._averaged: set[str] | None = None  # the keys, once the server has aggregated

    def accept(self, client: str, dxo: Any, before: State) -> None:
        if dxo.data_kind == DataKind.METRICS or self._averaged is not None:
            return
        if dxo.data_kind not in (DataKind.WEIGHTS, DataKind.WEIGHT_DIFF):
            raise FedworthError(f"Client {client!r} sent a {dxo.data_kind}, not a model or a difference.")
        if client in self._models:
            raise FedworthError(f"Client {client!r} sent a second model before the server aggregated.")
        model = copied(dxo.data)
        self._models[client] = plus(before, model) if dxo.data_kind == DataKind.WEIGHT_DIFF else model
        # NVFlare's default, for an aggregator that does not say which weights it used.
        steps = dxo.get_meta_prop(MetaKey.NUM_STEPS_CURRENT_ROUND)
        self.weights[client] = (
            float(steps) if isinstance(steps, Real) and 0 < float(steps) < math.inf else 1.0
        )

    def read_aggregators(self, parts: Iterable[Any]) -> None:
        """Under ScatterAndGather, the weights are in the aggregator until it aggregates."""
        for part in parts:
            for aggregator in getattr(part, "dxo_aggregators", {}).values():
                if history := aggregator.aggregation_helper.get_history():
                    self.weights = {entry["contributor_name"]: entry["weight"] for entry in history}

    def read_result(self, result: Any) -> None:
        if not isinstance(result, FLModel):
            self._averaged = set(from_shareable(result).data)
            return
        self._averaged = set(result.params or {})
        if sites := result.meta.get(AppConstants.METRICS_AGGREGATION_INFO, {}).get("site_weights"):
            self.weights = {site["name"]: site["weight"] for site in sites}

    def check_not_waiting(self) -> None:
        if self._averaged is not None:
            raise FedworthError("The workflow aggregated a round, but never showed its new model.")

    def models(self) -> dict[str, State]:
        """What the server averaged: not the keys that it excludes, nor a reply that came too late."""
        if self._averaged is None:
            raise FedworthError("The workflow changed its model without aggregating.")
        for client in self.weights:
            if client not in self._models:
                raise FedworthError(f"The server averaged a model from {client!r} that it never showed.")
            for key in sorted(self._averaged - self._models[client].keys()):
                raise FedworthError(
                    f"Client {client!r} left out {key!r}, which others sent. NVFlare then weights that "
                    "tensor differently from the rest, and a run has one weight for each client."
                )
        return {
            client: {key: tensor for key, tensor in self._models[client].items() if key in self._averaged}
            for client in self.weights
        }
