"""Where replicas, MIG instances and MPS shares are free, and where more could be made.

The kubelet picks the card, so these are counted by node, as kube-scheduler counts them.
"""

from collections import Counter
from collections.abc import Iterable

from gpuslice.domain.demand import Demand, Partitions
from gpuslice.domain.footprint import Footprint
from gpuslice.domain.sharing.annotations import PARTITIONING_LABEL, allows, is_partitioned
from gpuslice.domain.sharing.profiles import profile_of
from gpuslice.scheduling.state.ledger import Ledger
from gpuslice.scheduling.state.nodes import Nodes

_SHAPES_REMEMBERED = 256


class PartitionRoom:
    def __init__(self, ledger: Ledger, nodes: Nodes) -> None:
        self._ledger = ledger
        self._nodes = nodes
        self._examples: dict[Partitions, list[str]] = {}

    def outdate(self) -> None:
        """A node or its Device has changed."""
        self._examples.clear()

    def free(self, node: str) -> Counter[str]:
        """Negative while kept room waits for its victims."""
        free = Counter(dict(self._offers(node)))
        for promise in self._ledger.promises_on(node).values():
            for resource, count in promise.footprint.partitions:
                free[resource] -= count
        return free

    def lacking(
        self, node: str, demands: Iterable[Demand], *, placed: bool = False
    ) -> dict[str, int]:
        """In thousandths, if these came too or are `placed` already."""
        wanted: dict[str, int] = {}
        for resource, count in (each for it in demands for each in it.only_partitions):
            wanted[resource] = wanted.get(resource, 0) + (0 if placed else count)
        free = self.free(node) if wanted else {}
        return {it: 1000 * (count - free[it]) for it, count in wanted.items() if count > free[it]}

    def has_room_for(self, footprint: Footprint) -> bool:
        """Whether a promise that is in the ledger can be kept, beside all the others."""
        wanted = () if footprint.shares else footprint.partitions
        free = self.free(footprint.node) if wanted else {}
        return all(free[resource] >= 0 for resource, _ in wanted)

    def copies(self, node: str, wanted: Partitions) -> int:
        free = self.free(node) if self._offers(node) else {}
        return max(0, min(free.get(resource, 0) // count for resource, count in wanted))

    def least_crowded(self, nodes: list[str], wanted: Partitions) -> list[str]:
        """Replicas take turns on their card, so they are spread. Partitions may be packed."""
        resource = next((it for it, _ in wanted if not profile_of(it)), None)
        if resource is None:
            return nodes
        left = {it: self.free(it)[resource] / dict(self._offers(it))[resource] for it in nodes}
        most = max(left.values())
        return [it for it in nodes if left[it] == most]

    def may_be_cut(self, node: str, wanted: Partitions) -> bool:
        """Whether the reconciler may make some of them there."""
        labels = self._nodes.labels(node)
        profiles = [it for resource, _ in wanted if (it := profile_of(resource))]
        return bool(profiles and is_partitioned(labels)) and all(
            allows(labels[PARTITIONING_LABEL], it) for it in profiles
        )

    def examples(self, wanted: Partitions) -> list[str]:
        """Of the nodes that have or may make them, one for each price."""
        if wanted not in self._examples:
            if len(self._examples) >= _SHAPES_REMEMBERED:
                self.outdate()
            resources = {resource for resource, _ in wanted}
            by_price = {
                tuple(
                    (it.gpu.model, it.gpu.memory_bytes, it.portion)
                    for it in self._ledger.rates(node, wanted).values()
                ): node
                for node in self._nodes.names
                if resources <= dict(self._offers(node)).keys() or self.may_be_cut(node, wanted)
            }
            self._examples[wanted] = list(by_price.values())
        return self._examples[wanted]

    def _offers(self, node: str) -> Partitions:
        return self._nodes.traits(node).partitions if node in self._nodes.names else ()
