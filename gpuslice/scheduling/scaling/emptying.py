"""Which nearly empty node to empty, so that an autoscaler can remove it."""

from collections.abc import Container
from math import inf

from gpuslice.domain.inventory import NOTHING, Mode
from gpuslice.domain.node_state import NodeState
from gpuslice.scheduling.room.consolidation import Plan, rehouse
from gpuslice.scheduling.room.moves import Moves
from gpuslice.scheduling.room.victims import Budgets
from gpuslice.scheduling.state.books import Books
from gpuslice.scheduling.state.promise import State

# Of a node's cards, CPU and RAM. cluster-autoscaler draws its line there too.
NEARLY_EMPTY = 0.5


class Emptying:
    def __init__(self, books: Books, moves: Moves, after: float) -> None:
        """A node is tried each time that it has been nearly empty for `after` seconds, if not 0."""
        self._books = books
        self._ledger = books.ledger
        self._moves = moves
        self._after = after
        self._due_at: dict[str, float] = {}
        self._parts: dict[str, tuple[NodeState, float]] = {}

    def take_due(self, now: float, staying: Container[str] = ()) -> str | None:
        """The emptiest of the nodes whose pods may all move now. One is emptied at a time."""
        names = self._books.nodes.names if self._after and self._books.replicas.any_consent else ()
        parts = {it: self._part_in_use(it) for it in names if self._ledger.is_occupied(it)}
        self._parts = {it: self._parts[it] for it in parts}
        self._due_at = {
            node: self._due_at.get(node, now + self._after)
            for node, part in parts.items()
            if part < NEARLY_EMPTY and node not in staying
        }
        due = [it for it, at in self._due_at.items() if at <= now and not len(self._moves)]
        node = min(filter(self._tenants, due), key=lambda it: (parts[it], it), default=None)
        if node:
            self._due_at[node] = now + self._after
        return node

    def plan(self, node: str, budgets: Budgets) -> Plan:
        """Into nodes that stay in use. Empty unless every slice has a place."""
        others = self._books.nodes.names
        barred = {node, *(it for it in others if not self._stays_in_use(it))}
        return rehouse(self._books, self._tenants(node), barred, budgets)

    def _tenants(self, node: str) -> list[str]:
        """None, unless all of them may move."""
        replicas, promises = self._books.replicas, self._ledger.promises_on(node).items()
        uids = [uid for uid, it in promises if it.footprint.occupies_node]
        willing = all(replicas.consents(uid) and not replicas.rests(uid) for uid in uids)
        return uids if willing and len(uids) <= self._moves.allowance else []

    def _stays_in_use(self, node: str) -> bool:
        promises = self._ledger.promises_on(node).values() if self._ledger.is_occupied(node) else ()
        return any(
            it.state is State.BOUND and it.footprint.occupies_node and not it.terminating
            for it in promises
        )

    def _part_in_use(self, name: str) -> float:
        node, (counted, part) = self._ledger.placer.node(name), self._parts.get(name, (None, 0.0))
        if counted is not node:
            part = _part_of_cards(node)
            part = max(part, self._part_of_host(node)) if part < NEARLY_EMPTY else part
        self._parts[name] = node, part
        return part

    def _part_of_host(self, node: NodeState) -> float:
        """Pods without a slice are the autoscaler's to move, which it does only below the line."""
        others = [
            it for it in self._ledger.footprints_on(node.name).values() if not it.occupies_node
        ]
        return max(
            sum(it.cpu_millis for it in others) / (node.cpu_millis or inf),
            sum(it.ram_bytes for it in others) / (node.ram_bytes or inf),
        )


def _part_of_cards(node: NodeState) -> float:
    """We cannot move pods of another mode, so a node that has such cards counts as full."""
    if not node.gpus or any(gpu.mode is not Mode.SLICES for gpu in node.gpus):
        return 1.0
    used, size = sum(node.used, NOTHING), sum((gpu.capacity for gpu in node.gpus), NOTHING)
    return max(
        used.core / (size.core or inf),
        used.memory_bytes / (size.memory_bytes or inf),
        used.slots / size.slots,
    )
