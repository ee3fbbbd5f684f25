"""Which nearly empty node to empty, so that an autoscaler can remove it."""

from collections.abc import Container
from math import inf

from gpuslice.domain.inventory import NOTHING, Mode
from gpuslice.domain.node_state import NodeState
from gpuslice.domain.steps import Steps, batches
from gpuslice.scheduling.plan import Budgets, Plan
from gpuslice.scheduling.promise import State
from gpuslice.scheduling.room.consolidation import rehouse
from gpuslice.scheduling.room.moves import Moves, plan_of
from gpuslice.scheduling.room.rules import why_not_moved
from gpuslice.scheduling.state.books import Books

# Of a node's cards, CPU and RAM. cluster-autoscaler draws its line there too.
NEARLY_EMPTY = 0.5
_NODES_PER_STEP = 250


class Emptying:
    def __init__(self, books: Books, moves: Moves) -> None:
        """A node is tried each time that it has been nearly empty for as long as a move waits."""
        self._books = books
        self._ledger = books.ledger
        self._moves = moves
        self._after = books.patience.move_after
        self._due_at: dict[str, float] = {}
        self._parts: dict[str, tuple[NodeState, float]] = {}

    def take_due(self, now: float, staying: Container[str] = ()) -> Steps[str | None]:
        """The emptiest of the nodes whose pods may all move now. One is emptied at a time."""
        names = self._books.nodes.names if self._after and self._books.replicas.any_consent else ()
        parts: dict[str, float] = {}
        for some in batches(list(names), _NODES_PER_STEP):
            yield
            parts |= {it: self._part_in_use(it) for it in some if self._ledger.is_occupied(it)}
        self._parts = {it: self._parts[it] for it in parts}
        self._due_at = {
            node: self._due_at.get(node, now + self._after)
            for node, part in parts.items()
            if part < NEARLY_EMPTY and node not in staying
        }
        due = [it for it, at in self._due_at.items() if at <= now and not self._moves.departures]
        for node in sorted(due, key=lambda it: (parts[it], it)):
            yield
            if self._tenants(node, now):
                self._due_at[node] = now + self._after
                return node
        return None

    def plan(self, node: str, budgets: Budgets, now: float) -> Steps[Plan]:
        """Into nodes that stay in use. Empty unless every slice has a place."""
        fork, uids, barred = self._books.fork(), self._tenants(node, now), {node}
        for some in batches(fork.nodes.names, _NODES_PER_STEP):
            yield
            barred.update(it for it in some if not self._stays_in_use(it))
        moves = yield from rehouse(fork, uids, barred, budgets, now)
        return plan_of(fork, moves, f"so that node {node} can be removed")

    def _tenants(self, node: str, now: float) -> list[str]:
        """None, unless all of them may move."""
        replicas, promises = self._books.replicas, self._ledger.promises_on(node).items()
        uids = [uid for uid, it in promises if it.footprint.occupies_node]
        willing = all(
            uid in replicas.bound
            and not (replicas.rests(uid) or why_not_moved(self._books, uid, now))
            for uid in uids
        )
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
