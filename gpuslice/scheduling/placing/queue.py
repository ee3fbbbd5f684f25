"""The pods that wait for room, as arrays, so that a node's room is matched against all at once."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from gpuslice.domain.demand import Role
from gpuslice.domain.eligibility import closed, gate_of
from gpuslice.domain.inventory import MAX_GPUS_PER_NODE, Share
from gpuslice.domain.node_state import NodeState
from gpuslice.domain.placement import search_order
from gpuslice.domain.request import GpuRequest
from gpuslice.scheduling.packing.table import host_free
from gpuslice.scheduling.pods import PendingPod
from gpuslice.scheduling.teams.places import Numbers

_FIELDS = 16
_ON_NO_CARD = GpuRequest(count=MAX_GPUS_PER_NODE + 1)


class Fitting(NamedTuple):
    """Some of the queue, by rank. It holds until a pod is added or discarded."""

    queue: Sequence[PendingPod]
    places: Numbers
    teams: Numbers
    payers: Numbers
    # The least compute, memory and slots that each takes.
    sizes: Numbers

    def pod(self, at: int) -> PendingPod:
        return self.queue[int(self.places[at])]

    def within(self, allowance: Callable[[PendingPod], Share], some: Numbers) -> Iterator[int]:
        """`allowance` is the most that a pod may take of the node. It is asked once a payer."""
        payers, allowed = self.payers[some], np.zeros(len(some), np.bool_)
        for payer, at in dict(zip(payers.tolist(), some.tolist(), strict=True)).items():
            most = allowance(self.pod(at))
            bounds = [[most.core], [most.memory_bytes], [most.slots]]
            allowed |= (payers == payer) & (self.sizes[:, some] <= bounds).all(axis=0)
        yield from some[allowed].tolist()


class WaitingQueue:
    def __init__(self) -> None:
        self._pods: list[PendingPod] = []
        self._index: dict[str, int] = {}
        self._needs = np.zeros((_FIELDS, 16), np.int64)
        # Those that ask for no slice, and that `may_fit` leaves out.
        self.for_partitions: dict[PendingPod, None] = {}

    def __contains__(self, pod: PendingPod) -> bool:
        return pod.uid in self._index

    def __iter__(self) -> Iterator[PendingPod]:
        return iter(self._pods)

    def __len__(self) -> int:
        return len(self._pods)

    def add(self, pod: PendingPod, team: int, payer: Hashable) -> None:
        """`team` is its number. Pods with the same `payer` have the same limits."""
        self.discard(pod)
        if len(self._pods) == self._needs.shape[1]:
            self._needs = np.pad(self._needs, ((0, 0), (0, len(self._pods))))
        self._needs[:, len(self._pods)] = (*_needs_of(pod), team, hash(payer))
        self._index[pod.uid] = len(self._pods)
        self._pods.append(pod)
        if not pod.demand.containers:
            self.for_partitions[pod] = None

    def discard(self, pod: PendingPod) -> None:
        if (at := self._index.pop(pod.uid, None)) is None:
            return
        self.for_partitions.pop(self._pods[at], None)
        last = self._pods.pop()
        if at < len(self._pods):
            self._pods[at], self._index[last.uid] = last, at
            self._needs[:, at] = self._needs[:, len(self._pods)]

    def of_teams(self, numbers: Sequence[int]) -> list[PendingPod]:
        found = np.flatnonzero(np.isin(self._needs[14, : len(self._pods)], numbers))
        return [self._pods[at] for at in found.tolist()]

    def may_fit(self, node: NodeState, suits: Callable[[PendingPod], bool]) -> Fitting | None:
        """Those that the node may have room for. For one container the answer is exact.

        `suits` is asked once for all the pods that have the same rules.
        """
        cards = [
            (gpu, free)
            for card, gpu in enumerate(node.gpus)
            if gpu.in_service
            and (free := node.free(card)).slots > 0
            and free.core >= 0 <= free.memory_bytes
        ]
        if not cards:
            return None
        size, free_core, free_bytes, tenants = np.array(
            [
                (gpu.memory_bytes, free.core, free.memory_bytes, gpu.capacity.slots - free.slots)
                for gpu, free in cards
            ]
        ).T[:, :, None]
        needs = self._needs[:, : len(self._pods)]
        count, core, ratio, memory, exclusive = needs[:5]
        all_core, all_ratio, all_memory, cpu, ram, group = needs[5:11]
        fits = (core <= free_core) & (memory <= np.minimum(free_bytes, size))
        fits &= ratio * size < 100 * (free_bytes + 1)
        fits &= exclusive * tenants == 0
        least_bytes = all_memory + all_ratio * (size.min() // 100)
        found = np.flatnonzero(
            (fits.sum(axis=0) >= count)
            & (all_core <= free_core.sum())
            & (least_bytes <= free_bytes.sum())
            & (cpu <= host_free(node.cpu_millis, node.used_cpu_millis))
            & (ram <= host_free(node.ram_bytes, node.used_ram_bytes))
        )
        if not found.size:
            return None
        _, examples, group_of = np.unique(group[found], return_index=True, return_inverse=True)
        accepted, gate = np.zeros((len(cards), len(examples)), np.bool_), gate_of(node)
        for number, at in enumerate(found[examples].tolist()):
            pod = self._pods[at]
            if suits(pod) and not closed(gate, pod.demand):
                accepted[:, number] = [pod.demand.cards.accepts(gpu) for gpu, _ in cards]
        has_cards = (fits[:, found] & accepted[:, group_of]).sum(axis=0) >= count[found]
        found = found[has_cards]
        found = found[np.lexsort(needs[13:10:-1, found])]
        sizes = np.array([all_core, least_bytes, count])[:, found]
        teams, payers = needs[14:, found]
        return Fitting(self._pods, found, teams, payers, sizes) if len(found) else None


def _needs_of(pod: PendingPod) -> tuple[int, ...]:
    demand = pod.demand
    at = (search_order(demand) or [0])[0]
    largest = demand.containers[at].request if demand.containers else _ON_NO_CARD
    together = [each.request for each in demand.containers if each.role is not Role.INIT]
    gate = demand.isolation, demand.reaches_agent, demand.names_runtime_class
    return (
        largest.count,
        largest.core,
        largest.memory_ratio,
        largest.memory_bytes,
        largest.exclusive,
        sum(each.count * each.core for each in together),
        sum(each.count * each.memory_ratio for each in together),
        sum(each.count * each.memory_bytes for each in together),
        demand.cpu_millis,
        demand.ram_bytes,
        hash((pod.spec.rules, demand.cards, gate)),
        *pod.rank,
    )
