"""Where a gang's members sit, and where the next may, given those that have a seat."""

from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from gpuslice.domain.gang import Membership
from gpuslice.domain.placement import Placement
from gpuslice.domain.refusal import Refusal
from gpuslice.scheduling.gangs.domains import fewest, levels_of
from gpuslice.scheduling.pods import PendingPod
from gpuslice.scheduling.state.nodes import Nodes

# Members that can stand in for each other.
Shape = list[PendingPod]


@dataclass
class Seating:
    """A node and cards for each member that has room."""

    nodes: dict[PendingPod, str] = field(default_factory=dict)
    placements: dict[PendingPod, Placement] = field(default_factory=dict)
    complete: bool = False
    # The first member that found no room, and the max that stopped one, if any did.
    stuck: PendingPod | None = None
    at_max: Refusal | None = None


class Filling:
    """A plan in the making. The arguments are those of its task."""

    def __init__(
        self,
        nodes: Nodes,
        needs: Counter[str],
        most: int,
        anchors: Iterable[tuple[Membership, str]],
        preferred: Sequence[str],
    ) -> None:
        self.plan = Seating()
        self.used: set[str] = set()
        # The shapes after the one in hand, which its domain should have room for too.
        self.to_come: Sequence[Shape] = ()
        self._nodes = nodes
        self._needs = needs.copy()
        self._most = None if needs else most
        self._preferred = preferred
        self._taken: set[Hashable] = set()
        # By the key and name of a pod set: the value that its members have.
        self._values: dict[tuple[str, str], str] = {}
        for membership, node in anchors:
            self._occupy(membership, node)

    def wanted(self, pod: PendingPod) -> int:
        if self._most is not None:
            return self._most - len(self.plan.nodes)
        return self._needs[pod.spec.membership.name] if pod.spec.membership else 1

    def admits(self, pod: PendingPod, node: str) -> bool:
        membership = pod.spec.membership
        if key := (pod_set := _set_of(membership))[0]:
            value = self._nodes.labels(node).get(key)
            if value is None or value != self._values.get(pod_set, value):
                return False
        return self._taken.isdisjoint(self._places(membership, node))

    def admits_among(self, nodes: Collection[str], pod: PendingPod, node: str) -> bool:
        return node in nodes and self.admits(pod, node)

    def by_domain(self, queue: Shape, copies: Mapping[str, int]) -> Iterator[Mapping[str, int]]:
        """`copies` in parts, in the order in which the `queue` is to fill them."""
        pod, nodes = queue[0], self._nodes
        key, _ = pod_set = _set_of(pod.spec.membership)
        more = sum(
            min(len(shape), self.wanted(shape[0]))
            for shape in self.to_come
            if shape[0].demand.containers
            and (not key or _set_of(shape[0].spec.membership) == pod_set)
        )

        def left() -> int:
            return len(queue) + more

        admitted = {it: n for it, n in copies.items() if self.admits(pod, it)} if key else copies
        for some in fewest(nodes, [key] if key else [], admitted, (), left):
            yield from fewest(nodes, self._preferred, some, self.used, left)
            if pod_set in self._values:
                return

    def add(self, pod: PendingPod, node: str, placement: Placement) -> None:
        self.plan.nodes[pod], self.plan.placements[pod] = node, placement
        self._occupy(pod.spec.membership, node)
        if pod.spec.membership:
            self._needs[pod.spec.membership.name] -= 1

    def _occupy(self, membership: Membership | None, node: str) -> None:
        self.used.add(node)
        self._taken.update(self._places(membership, node))
        pod_set = _set_of(membership)
        if (value := self._nodes.labels(node).get(pod_set[0])) is not None:
            self._values.setdefault(pod_set, value)

    def _places(self, membership: Membership | None, node: str) -> Iterator[Hashable]:
        for key, rule in membership.apart if membership else ():
            if (value := self._nodes.labels(node).get(key) if key else node) is not None:
                yield key, rule, value


def _set_of(membership: Membership | None) -> tuple[str, str]:
    levels = levels_of(membership)
    return levels.set_key, levels.pod_set
