"""The largest requests that would start now in a namespace, as the scheduler's core tries them."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from gpuslice.domain.demand import CardFilter, ContainerDemand, Demand, Role
from gpuslice.domain.node_rules import NodeRules, Toleration
from gpuslice.domain.quantity import MI
from gpuslice.domain.request import GpuRequest
from gpuslice.reports.base import Report
from gpuslice.reports.own.ceilings import Ceilings
from gpuslice.reports.snapshot import Snapshot
from gpuslice.reports.status.cards import CardUse, Usage
from gpuslice.scheduling.pods import UnboundPod
from gpuslice_extender.webhook.new_pod import GPU_TAINT

# The webhook gives every GPU pod this toleration.
_PLAIN = NodeRules(tolerations=(Toleration(key=GPU_TAINT.key, operator="Exists"),))
# Of each model. The roomiest may be kept for a pod that waits.
_NODES_TRIED = 3


class Offer(Report, kw_only=True):
    model: str
    # On one card, both at once.
    memory_bytes: int
    core: int
    # On one node.
    whole_cards: int


class _Room(NamedTuple):
    node: str
    cards: Sequence[CardUse]


class Offers:
    def __init__(self, snapshot: Snapshot, usage: Usage, ceilings: Mapping[str, Ceilings]) -> None:
        self._snapshot, self._ceilings = snapshot, ceilings
        allowed, rooms = set(snapshot.view.suitable(_PLAIN)), defaultdict[str, list[_Room]](list)
        for node in (it for it in usage.nodes if it.name in allowed):
            free = [it for it in node.cards if it.free_memory_bytes >= MI]
            for model in {it.model for it in free}:
                cards = sorted((it for it in free if it.model == model), key=_free, reverse=True)
                rooms[model].append(_Room(node.name, cards))
        self._rooms = {
            model: sorted(some, key=_roominess, reverse=True)[:_NODES_TRIED]
            for model, some in sorted(rooms.items())
        }

    def to(self, namespace: str) -> list[Offer]:
        """For a pod with no selector, toleration or team of its own, and little CPU and RAM."""
        offers = []
        for model, rooms in self._rooms.items():
            size, core = max(self._slice(namespace, it) for it in rooms)
            whole = max(self._whole(namespace, it) for it in rooms)
            if ceilings := self._ceilings.get(namespace):  # The largest may be below a minimum.
                cards = GpuRequest(count=whole or 1, core=100, memory_ratio=100)
                whole *= not ceilings.is_out_of_range(cards)
                size *= not ceilings.is_out_of_range(GpuRequest(memory_bytes=size or MI, core=core))
            if size:
                offers.append(Offer(model=model, memory_bytes=size, core=core, whole_cards=whole))
        return offers

    def _slice(self, namespace: str, room: _Room) -> tuple[int, int]:
        card = room.cards[0]

        def starts(mebibytes: int, core: int = 0) -> bool:
            request = GpuRequest(memory_bytes=mebibytes * MI, core=core)
            return self._starts(namespace, request, _Room(room.node, [card]))

        size = _largest(card.free_memory_bytes // MI, starts)
        return size * MI, size and _largest(card.free_core, lambda core: starts(size, core))

    def _whole(self, namespace: str, room: _Room) -> int:
        def starts(count: int) -> bool:
            request = GpuRequest(count=count, core=100, memory_ratio=100)
            return self._starts(namespace, request, room)

        return _largest(_roominess(room)[0], starts)

    def _starts(self, namespace: str, request: GpuRequest, room: _Room) -> bool:
        if (ceilings := self._ceilings.get(namespace)) and ceilings.is_too_large(request):
            return False
        demand = Demand(
            containers=(ContainerDemand("main", Role.APP, request),),
            cards=CardFilter(include_uuids=frozenset(it.uuid.lower() for it in room.cards)),
            names_runtime_class=True,
        )
        pod = UnboundPod(uid="", demand=demand, namespace=namespace)
        return not self._snapshot.scheduler.refusals(pod, [room.node])


def _free(card: CardUse) -> tuple[int, int]:
    return card.free_memory_bytes, card.free_core


def _roominess(room: _Room) -> tuple[int, int, int]:
    return sum(not it.pods for it in room.cards), *_free(room.cards[0])


def _largest(most: int, starts: Callable[[int], bool]) -> int:
    """0 if none does."""
    if most < 1 or starts(most):
        return most
    return bisect_left(range(1, most), True, key=lambda it: not starts(it)) if starts(1) else 0
