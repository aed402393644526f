"""Who a Flower node is. Its id will not do: an unregistered node gets a new one whenever it starts."""

import hashlib
import logging
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from typing import Any

from flwr.app import ConfigRecord, Context, Message, MessageType
from flwr.common.constant import NOOP_FLWR_AID

DECLARED = "fedworth-client"
_LEGACY_METRICS = "fitres.metrics"  # the only part of a reply that reaches an older strategy


def declare_name(
    message: Message, context: Context, call_next: Callable[[Message, Context], Message]
) -> Message:
    """A ClientApp mod that signs each update with the node config's `name`, or else its `partition-id`.

    Nothing proves such a name, and the run says so.
    """
    reply = call_next(message, context)
    config = context.node_config
    name = config.get("name", f"partition-{config['partition-id']}" if "partition-id" in config else None)
    is_training = message.metadata.message_type.partition(".")[0] == MessageType.TRAIN
    if name is not None and is_training and reply.has_content():
        records = reply.content.config_records
        if _LEGACY_METRICS in records:
            records[_LEGACY_METRICS][DECLARED] = str(name)
        else:
            reply.content[DECLARED] = ConfigRecord({"name": str(name)})
    return reply


class Names:
    """In order of trust: the name a node was registered under, the name it declares, its public key."""

    def __init__(self, log: logging.Logger) -> None:
        self._log = log
        self._nodes: dict[object, Any] = {}
        self._logged: set[tuple[object, str]] = set()

    def learn(self, grid: Any) -> None:
        """Ask while the nodes are there: one may be gone by the time its reply is aggregated."""
        self._nodes |= {node.node_id: node for node in grid.get_nodes()}

    def of(self, declared: Mapping[Any, object], proven: Collection[object]) -> dict[Any, tuple[str, bool]]:
        """Each node's name, and whether it is authenticated. Nobody can declare a name that is `proven`."""
        reserved = {*proven, *(node.name for node in self._nodes.values()), *map(self._key, self._nodes)}
        names = {}
        for node, claim in declared.items():
            known, claim = self._nodes.get(node), str(claim or "").strip()
            if known and known.name.strip():
                names[node] = known.name.strip(), True
            elif known and known.owner_aid not in ("", NOOP_FLWR_AID):  # registered by an account
                names[node] = self._key(node), True
            else:
                names[node] = claim if claim and claim not in reserved else self._key(node), False
        counts = Counter(name for name, _ in names.values())
        for node, (name, is_proven) in names.items():
            if counts[name] > 1:
                names[node] = f"{name} ({self._key(node)})", is_proven
            self._announce(node, *names[node])
        return names

    def _key(self, node: object) -> str:
        key = getattr(self._nodes.get(node), "public_key", None)
        return f"key-{hashlib.sha256(key).hexdigest()[:16]}" if key else f"node-{node}"

    def _announce(self, node: object, name: str, is_proven: bool) -> None:
        if (node, name) in self._logged:
            return
        self._logged.add((node, name))
        if is_proven or self._key(node) not in name:
            kind = "authenticated" if is_proven else "by its own word"
            self._log.info("fedworth: node %s is %r (%s)", node, name, kind)
        else:
            self._log.warning(
                "fedworth: node %s has no name of its own, so it is recorded as %r and may come back as "
                "another client. Register it with --name, or give its ClientApp the mod declare_name.",
                node,
                name,
            )
