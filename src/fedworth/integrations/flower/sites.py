"""Scoring coalitions with the clients' own evaluation code."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from flwr.app import ConfigRecord, Message, MessageType, RecordDict
from flwr.common import Code, EvaluateIns, ndarrays_to_parameters
from flwr.compat.common.recorddict_compat import evaluateins_to_recorddict, recorddict_to_evaluateres

from fedworth.errors import FedworthError
from fedworth.files import PathLike
from fedworth.integrations.at_sites import check_consent, value_by_asking
from fedworth.integrations.flower.apis import declared_in
from fedworth.integrations.flower.messages import exchange
from fedworth.integrations.flower.mods import SCORE
from fedworth.integrations.flower.names import Names
from fedworth.integrations.flower.notes import Notes, read_masks
from fedworth.results import Result
from fedworth.run import Run
from fedworth.scoring.function import Weights

Score = tuple[float, float] | Exception


def value_at_sites(
    run: PathLike | Run,
    grid: Any,
    *,
    metric: str,
    share_models: bool = False,
    higher_is_better: bool | None = None,
    config: Mapping[str, Any] | None = None,
    timeout: float = 3600,
    batch_size: int | None = None,
    **options: Any,
) -> Result:
    """Value a run on the test data of the connected nodes, in the ServerApp that trained or a later one.

    Args:
        run: The run, or its folder.
        grid: The ServerApp's.
        metric: What the clients call their score, as in "eval_acc". A NumPyClient's loss is "loss".
        share_models: The members' consent: each site is sent the other members' models.
        higher_is_better: Needed only where the metric's name does not tell.
        config: Added to the config of the federation's last evaluation.
        timeout: The seconds to wait for each message round.
        batch_size: How many models a message round holds. By default up to 64, or 128 MB for a site.
        **options: Those of `fedworth.value`, such as `policy`, `budget` and `without_sites`.

    Returns:
        A result like any other.

    Example:
        >>> result = value_at_sites("run", grid, metric="accuracy", share_models=True)  # doctest: +SKIP
    """
    check_consent(share_models)
    if not hasattr(grid, "push_messages"):
        raise FedworthError(f"Expected the Grid of a ServerApp's main function, not {grid!r}.")
    run = run if isinstance(run, Run) else Run(Path(run).expanduser())
    without = options.get("without_sites") or ()
    sites = _Sites(
        run, grid, metric, config or {}, timeout, {without} if isinstance(without, str) else {*without}
    )
    return value_by_asking(
        run,
        sites.ask,
        metric=metric,
        share_models=share_models,
        higher_is_better=higher_is_better,
        batch_size=batch_size,
        **options,
    )


class _Sites:
    def __init__(
        self, run: Run, grid: Any, metric: str, config: Mapping[str, Any], timeout: float, without: set[str]
    ) -> None:
        self._run, self._grid, self._metric, self._timeout, self._without = (
            run,
            grid,
            metric,
            timeout,
            without,
        )
        self._notes, self._masks = Notes.read(run.path), read_masks(run.path)
        last_round = {} if self._notes.legacy else {"server-round": len(run.rounds)}
        self._config = last_round | self._notes.evaluate_config | dict(config)
        self._log = logging.getLogger("flwr")
        self._names = Names(self._notes, self._log)
        self._proven = {client for round_ in run.rounds for client in round_.authenticated or ()}

    def ask(self, models: list[Weights]) -> list[dict[str, Score]]:
        self._names.learn(self._grid)
        nodes = [node for node in self._grid.get_node_ids() if self._names.last(node) not in self._without]
        self._log.info("fedworth: scoring %d models at %d sites", len(models), len(nodes))
        messages = [
            Message(content, node, MessageType.EVALUATE, group_id=f"{SCORE}{place}")
            for place, content in enumerate(map(self._content, models))
            for node in nodes
        ]
        replies = {
            (reply.metadata.group_id, reply.metadata.src_node_id): reply
            for reply in exchange(self._grid, messages, self._timeout)
        }
        declared = {node: declared_in(r.content) for (_, node), r in replies.items() if r.has_content()}
        names = {node: self._names.last(node) for node in nodes}
        names |= {
            n: name for n, (name, _) in self._names.of(declared, self._proven, self._run.clients).items()
        }
        # Without a member's test data the values would be other ones, so that takes the user's word.
        absent: dict[str, Score] = dict.fromkeys(
            map(str, self._run.clients), ConnectionError("not connected")
        )
        nodes.sort(key=declared.__contains__)  # the old id of a restarted node gives way to its new one
        return [
            absent | {names[node]: self._score(replies.get((f"{SCORE}{place}", node))) for node in nodes}
            for place in range(len(models))
        ]

    def _content(self, model: Weights) -> RecordDict:
        notes, arrays = self._notes, self._notes.arrays(model | self._masks)
        if notes.legacy:
            order = EvaluateIns(ndarrays_to_parameters(arrays.to_numpy_ndarrays()), self._config)
            return evaluateins_to_recorddict(order, keep_input=True)
        return RecordDict({notes.arrayrecord_key: arrays, notes.configrecord_key: ConfigRecord(self._config)})

    def _score(self, reply: Any) -> Score:
        if reply is None or reply.has_error():
            return RuntimeError(reply.error.reason if reply else "no reply")
        if self._notes.legacy:
            result = recorddict_to_evaluateres(reply.content)
            if result.status.code != Code.OK:
                return RuntimeError(result.status.message)
            metrics, rows = {"loss": result.loss, **result.metrics}, result.num_examples
        else:
            metrics = {
                key: n for record in reply.content.metric_records.values() for key, n in record.items()
            }
            rows = metrics.get(self._notes.weighted_by_key)
        if rows == 0:
            return 0.0, 0
        if self._metric not in metrics or rows is None:
            lacking = self._notes.weighted_by_key if rows is None else self._metric
            return LookupError(f"it reports {', '.join(metrics) or 'nothing'}, and no {lacking!r}")
        return metrics[self._metric], rows
