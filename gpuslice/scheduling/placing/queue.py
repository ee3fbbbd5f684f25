"""The pods that wait for room, as arrays, so that a node's room is matched against all at once."""

from collections.abc import Callable, Iterator

import numpy as np

from gpuslice.domain.demand import Role
from gpuslice.domain.eligibility import closed, gate_of
from gpuslice.domain.inventory import Share
from gpuslice.domain.node_state import NodeState
from gpuslice.domain.placement import search_order
from gpuslice.scheduling.packing.table import host_free
from gpuslice.scheduling.pods import PendingPod

_FIELDS = 14


class WaitingQueue:
    def __init__(self) -> None:
        self._pods: list[PendingPod] = []
        self._index: dict[str, int] = {}
        self._needs = np.zeros((_FIELDS, 16), np.int64)

    def __contains__(self, pod: PendingPod) -> bool:
        return pod.uid in self._index

    def __iter__(self) -> Iterator[PendingPod]:
        return iter(self._pods)

    def __len__(self) -> int:
        return len(self._pods)

    def add(self, pod: PendingPod, *, in_a_team: bool) -> None:
        self.discard(pod)
        if len(self._pods) == self._needs.shape[1]:
            self._needs = np.pad(self._needs, ((0, 0), (0, len(self._pods))))
        self._needs[:, len(self._pods)] = _needs_of(pod, in_a_team)
        self._index[pod.uid] = len(self._pods)
        self._pods.append(pod)

    def discard(self, pod: PendingPod) -> None:
        if (at := self._index.pop(pod.uid, None)) is None:
            return
        last = self._pods.pop()
        if at < len(self._pods):
            self._pods[at], self._index[last.uid] = last, at
            self._needs[:, at] = self._needs[:, len(self._pods)]

    def may_fit(
        self, node: NodeState, allowance: Callable[[PendingPod], Share | None]
    ) -> Iterator[PendingPod]:
        """Those that the node may have room for, by rank. For one container the answer is exact.

        `allowance` is the most that a pod may take of the node, or None if that does not suit it.
        It is asked once for all the pods that have the same rules and team.
        """
        cards = [
            (gpu, free)
            for card, gpu in enumerate(node.gpus)
            if gpu.in_service
            and (free := node.free(card)).slots > 0
            and free.core >= 0 <= free.memory_bytes
        ]
        if not cards:
            return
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
        _, examples, group_of = np.unique(group[found], return_index=True, return_inverse=True)
        accepted, gate = np.zeros((len(cards), len(examples)), np.bool_), gate_of(node)
        most = np.zeros((3, len(examples)), np.int64)
        for number, at in enumerate(found[examples].tolist()):
            pod = self._pods[at]
            if (share := allowance(pod)) and not closed(gate, pod.demand):
                most[:, number] = share.core, share.memory_bytes, share.slots
                accepted[:, number] = [pod.demand.cards.accepts(gpu) for gpu, _ in cards]
        allowed = (np.array([all_core, least_bytes, count])[:, found] <= most[:, group_of]).all(0)
        has_cards = (fits[:, found] & accepted[:, group_of]).sum(axis=0) >= count[found]
        found = found[allowed & has_cards]
        yield from map(self._pods.__getitem__, found[np.lexsort(needs[:10:-1, found])].tolist())


def _needs_of(pod: PendingPod, in_a_team: bool) -> tuple[int, ...]:
    demand = pod.demand
    largest = demand.containers[(search_order(demand) or [0])[0]].request
    together = [each.request for each in demand.containers if each.role is not Role.INIT]
    gate = demand.isolation, demand.reaches_agent, demand.names_runtime_class
    team = in_a_team and pod.spec.namespace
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
        hash((pod.spec.rules, demand.cards, gate, team)),
        *pod.rank,
    )
