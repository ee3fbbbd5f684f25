"""Every node as a column of arrays, kept current one node at a time.

Card arrays have a row for each card of the largest node. Column 0 is a node with nothing, which
stands for every unknown name.
"""

from collections.abc import Hashable, Sequence, Set
from copy import copy

import numpy as np

from gpuslice.domain.demand import Scope
from gpuslice.domain.eligibility import Gate, gate_of
from gpuslice.domain.inventory import Gpu
from gpuslice.domain.node_state import NodeState
from gpuslice.domain.request import GpuRequest
from gpuslice.domain.topology import groups_of, has_topology, nvlink_islands
from gpuslice.scheduling.packing.columns import Columns
from gpuslice.scheduling.packing.levels import IDLE, LEVELS, Ints, level_of

WHOLE_CARD = GpuRequest(core=100, memory_ratio=100)
# Stands for the CPU or RAM of a node that has not reported it.
PLENTY = 1 << 52

_CARD_FIELDS = 13
_NODE_FIELDS = 10
_SPARE_KINDS = 256


class NodeTable:
    def __init__(self) -> None:
        self.nodes: dict[str, NodeState] = {}
        # The row of each card, by node and UUID.
        self.rows: dict[str, dict[str, int]] = {}
        # Counts every change, and those to more than what pods use.
        self.version = 0
        self.layout_version = 0
        self._clear()

    def fork(self) -> "NodeTable":
        other = copy(self)
        other.nodes, other.rows = self.nodes.copy(), self.rows.copy()
        other.columns, other.kinds = self.columns.fork(), self.kinds.copy()
        other.gates, other._kind_numbers = self.gates.copy(), self._kind_numbers.copy()
        other.crowd = self.crowd.copy()
        other._cards, other._hosts = self._cards.copy(), self._hosts.copy()
        other._make_room(0)
        return other

    def _clear(self) -> None:
        self.columns = Columns()
        # One card for each sort that requests tell apart. Kind 0 is the absence of a card.
        self.kinds: list[Gpu | None] = [None]
        # Of those, the cards in service, and these with the time-sliced or partitioned ones.
        self.serving_kinds: tuple[Gpu, ...] = ()
        self.charged_kinds: tuple[Gpu, ...] = ()
        self.gates: dict[Gate, int] = {gate_of(NodeState(name="")): 0}
        # How many cards stand at each level.
        self.crowd = np.zeros(LEVELS, np.int64)
        self._kind_numbers: dict[Hashable, int] = {}
        self._kind_limit = _SPARE_KINDS
        self._by_uuid: dict[str, list[tuple[int, int]]] | None = None
        self._by_labels: list[tuple[Gpu, Ints]] | None = None
        self._cards = np.zeros((_CARD_FIELDS, 1, 1), np.int64)
        self._hosts = np.zeros((_NODE_FIELDS, 1), np.int64)
        self._make_room(1)

    def _make_room(self, cards: int) -> None:
        _, height, width = self._cards.shape
        # Grown by a little at a time, since spare columns are computed on like any other.
        wider = 0 if len(self.columns.names) <= width else width // 16 + 1
        if wider or cards > height:
            self._cards = np.pad(self._cards, ((0, 0), (0, max(0, cards - height)), (0, wider)))
            self._hosts = np.pad(self._hosts, ((0, 0), (0, wider)))
        self.free: Ints = self._cards[0:3]  # Compute, memory and slots.
        self.level: Ints = self._cards[3]
        self.ungranted_memory: Ints = self._cards[4]  # Free, or held by unmanaged processes.
        self.headroom: Ints = self._cards[5]
        self.capacity: Ints = self._cards[6:8]  # Compute and memory.
        self.kind: Ints = self._cards[8]
        self.island: Ints = self._cards[9]
        self.group: dict[Scope, Ints] = dict(zip(Scope, self._cards[10:], strict=True))
        self.host_free: Ints = self._hosts[0:2]  # CPU and RAM.
        self.host_size: Ints = self._hosts[2:4]
        self.gate: Ints = self._hosts[4]
        self.idle_cards: Ints = self._hosts[5]
        self.serving_cards: Ints = self._hosts[6]
        self.wired: Ints = self._hosts[7]  # Whether the node's topology is known.
        self.changed_at: Ints = self._hosts[8]
        self.occupants: Ints = self._hosts[9]

    def host_limit(self) -> Ints:
        """The free CPU and RAM that each node would have with no pods."""
        return np.where(self.host_size > 0, self.host_size, PLENTY)

    def find(self, uuids: Set[str]) -> list[tuple[int, int]]:
        """The row and column of each card with one of these lower-case UUIDs."""
        if self._by_uuid is None:
            self._by_uuid = {}
            for name, node in self.nodes.items():
                for card, gpu in enumerate(node.gpus):
                    places = self._by_uuid.setdefault(gpu.uuid.lower(), [])
                    places.append((card, self.columns.assign(name)))
        return [place for uuid in uuids for place in self._by_uuid.get(uuid, ())]

    def by_labels(self) -> list[tuple[Gpu, Ints]]:
        """One card for each set of labels, and the rows and columns of all that have it."""
        if self._by_labels is None:
            groups: dict[Hashable, tuple[Gpu, list[tuple[int, int]]]] = {}
            for name, node in self.nodes.items():
                column = self.columns.assign(name)
                for card, gpu in enumerate(node.gpus):
                    key = gpu.model, gpu.mode, gpu.labels
                    groups.setdefault(key, (gpu, []))[1].append((card, column))
            self._by_labels = [(gpu, np.array(places).T) for gpu, places in groups.values()]
        return self._by_labels

    def update(self, node: NodeState) -> None:
        old = self.nodes.get(node.name)
        if node == old:  # As after a trial.
            return
        self.nodes[node.name] = node
        self._write(self.columns.assign(node.name), node, old)
        if len(self.kinds) > self._kind_limit:
            self._drop_unused_kinds()

    def remove(self, name: str) -> None:
        if self.nodes.pop(name, None) is not None:
            self._write(self.columns.release(name), NodeState(name=""), None)
            self.rows.pop(name, None)

    def _drop_unused_kinds(self) -> None:
        self._clear()
        for node in self.nodes.values():
            self._write(self.columns.assign(node.name), node, None)
        self._kind_limit = 2 * len(self.kinds) + _SPARE_KINDS

    def _write(self, column: int, node: NodeState, old: NodeState | None) -> None:
        self.version += 1
        gpus, size = node.gpus, (node.cpu_millis, node.ram_bytes)
        changed: Sequence[int] = range(len(gpus))
        if old is None or (old.inventory, old.cpu_millis, old.ram_bytes) != (node.inventory, *size):
            self._write_layout(column, node)
        else:
            changed = [
                card
                for card in changed
                if old.used[card] != node.used[card] or old.headroom or node.headroom
            ]
            for card in changed:
                self.crowd[self.level.item(card, column)] -= 1
        for card in changed:
            gpu, free = gpus[card], node.free(card)
            # Any deficit is as good as another, and a forged one may not fit 64 bits.
            amounts = max(free.core, -1), max(free.memory_bytes, -1), max(free.slots, -1)
            ungranted, level = free.memory_bytes + gpu.unmanaged_bytes, level_of(gpu, free)
            headroom = node.headroom.get(gpu.uuid, 0)
            self._cards[:6, card, column] = *amounts, level, max(ungranted, -1), headroom
            self.crowd[level] += 1
        self.host_free[0, column] = host_free(node.cpu_millis, node.used_cpu_millis)
        self.host_free[1, column] = host_free(node.ram_bytes, node.used_ram_bytes)
        self.gate[column] = self.gates.setdefault(gate_of(node), len(self.gates))
        self.idle_cards[column] = self.level[:, column].tolist().count(IDLE)
        self.changed_at[column], self.occupants[column] = self.version, node.occupants

    def _write_layout(self, column: int, node: NodeState) -> None:
        self.layout_version += 1
        self._by_uuid = self._by_labels = None
        gpus = node.gpus
        self.rows[node.name] = {gpu.uuid: row for row, gpu in enumerate(gpus)}
        self._make_room(len(gpus))
        np.subtract.at(self.crowd, self.level[self.kind[:, column] > 0, column], 1)
        self._cards[:, :, column] = 0
        self._cards[6:, : len(gpus), column] = [
            [gpu.capacity.core for gpu in gpus],
            [gpu.capacity.memory_bytes for gpu in gpus],
            [self._kind_of(gpu) for gpu in gpus],
            nvlink_islands(gpus),
            *(groups_of(gpus, scope) for scope in Scope),
        ]
        self.host_size[:, column] = min(node.cpu_millis, PLENTY), min(node.ram_bytes, PLENTY)
        self.serving_cards[column] = sum(gpu.in_service for gpu in gpus)
        self.wired[column] = any(map(has_topology, gpus))

    def _kind_of(self, gpu: Gpu) -> int:
        key = gpu.model, gpu.healthy, gpu.mode, gpu.in_service, WHOLE_CARD.share_of(gpu)
        if key not in self._kind_numbers:
            self._kind_numbers[key] = len(self.kinds)
            self.kinds.append(gpu)
            self.serving_kinds += (gpu,) * gpu.in_service
            self.charged_kinds += (gpu,) * (gpu.in_service or gpu.serves_partitions)
        return self._kind_numbers[key]


def host_free(size: int, used: int) -> int:
    return min(max(size - used, 0), PLENTY) if size else PLENTY
