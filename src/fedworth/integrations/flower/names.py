"""Who a Flower node is. Its id will not do: an unregistered node gets a new one whenever it starts."""

import hashlib
import logging
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

from flwr.common.constant import NOOP_FLWR_AID

from fedworth.clients import as_read
from fedworth.integrations.flower.notes import Notes


class Names:
    """In order of trust: the name a node was registered under, the name it declares, its public key.

    A node keeps the name that it got. One that asks for another's has its key added.
    """

    def __init__(self, notes: Notes, log: logging.Logger) -> None:
        self._notes, self._log = notes, log
        self._nodes: dict[object, Any] = {}
        self._logged: set[tuple[object, str]] = set()

    def learn(self, grid: Any) -> None:
        """Ask while the nodes are there: one may be gone by the time its reply is aggregated."""
        self._nodes |= {node.node_id: node for node in grid.get_nodes()}

    def last(self, node: object) -> str:
        """The name of a node that has not said it now, as far as it is known."""
        return self._notes.nodes.get(str(node), self._wish(node, None, ())[:1] * 2)[1]

    def of(
        self, declared: Mapping[Any, object], proven: Collection[Any], clients: Collection[Any]
    ) -> dict[Any, tuple[str, bool]]:
        """Each node's name, and whether it is authenticated.

        `clients` are those of the run so far. Nobody can declare a name that is `proven`.
        """
        given, registered = self._notes.nodes, (node.name for node in self._nodes.values())
        reserved = set(map(as_read, (*proven, *self._notes.holders, *registered)))
        reserved |= set(map(self._key, self._nodes))
        wishes = {node: self._wish(node, claim, reserved) for node, claim in declared.items()}
        new = {node for node, (wish, _) in wishes.items() if given.get(str(node), ("",))[0] != wish}
        asked = Counter(as_read(wishes[node][0]) for node in new)
        spelled = {as_read(name): name for name in (*(name for _, name in given.values()), *clients)}
        ages = {node: age for age, node in enumerate(given)}
        names: dict[Any, tuple[str, bool]] = {}
        used = set()
        for node in sorted(wishes, key=lambda node: (node in new, ages.get(str(node), 0))):
            wish, is_proven = wishes[node]
            name = wish if node in new else given[str(node)][1]
            is_free = node not in new or (
                spelled.get(as_read(name), name) == name
                and (self._holds(node, name) if is_proven else asked[as_read(name)] == 1)
            )
            if not is_free or name in used:
                name = f"{wish} ({self._key(node)})"
            given[str(node)], names[node] = (wish, name), (name, is_proven)
            used.add(name)
            self._announce(node, name, is_proven)
        return names

    def _wish(self, node: object, claim: object, reserved: Collection[str]) -> tuple[str, bool]:
        known, claim = self._nodes.get(node), str(claim or "").strip()
        if known and known.name.strip():
            return known.name.strip(), True
        if known and known.owner_aid not in ("", NOOP_FLWR_AID):  # registered by an account
            return self._key(node), True
        return claim if claim and as_read(claim) not in reserved else self._key(node), False

    def _holds(self, node: object, name: str) -> bool:
        """Anyone can register a node under any name. Only its key is unique."""
        reading, key = as_read(name), self._key(node)
        keys = {self._key(other) for other, known in self._nodes.items() if as_read(known.name) == reading}
        return self._notes.holders.setdefault(reading, key if keys <= {key} else "") == key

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
