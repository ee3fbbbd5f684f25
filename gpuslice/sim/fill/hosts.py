"""The nodes as kube-scheduler counts them: their CPU, RAM, labels and taints."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from gpuslice.domain.node_rules import NodeRules
from gpuslice.scheduling.scheduler import Scheduler
from gpuslice.sim.workload.trace import TraceNode, TracePod

Mask = NDArray[np.bool_]


class Hosts:
    def __init__(self, nodes: Sequence[TraceNode], scheduler: Scheduler) -> None:
        """Tells the scheduler of the nodes."""
        self._scheduler = scheduler
        self._nodes = nodes
        self._names = np.array([node.name for node in nodes], object)
        self._index = {node.name: index for index, node in enumerate(nodes)}
        self._cpu = np.array([node.cpu_millis or np.inf for node in nodes], np.float64)
        self._ram = np.array([node.ram_bytes or np.inf for node in nodes], np.float64)
        self._suitable: dict[tuple[frozenset[str], NodeRules], Mask] = {}
        for node in nodes:
            scheduler.device_changed(node.name, node.inventory)
            scheduler.node_changed(node.traits, (node.cpu_millis, node.ram_bytes))

    def offered(self, pod: TracePod) -> list[str]:
        names: list[str] = self._names.compress(self._suit(pod) & self._have_room(pod)).tolist()
        return names

    def too_full(self, pod: TracePod) -> list[str]:
        """Those that would be offered, but for their CPU or RAM."""
        names: list[str] = self._names.compress(self._suit(pod) & ~self._have_room(pod)).tolist()
        return names

    def take(self, node: str, pod: TracePod) -> None:
        self._cpu[self._index[node]] -= pod.cpu_millis
        self._ram[self._index[node]] -= pod.ram_bytes

    def give_back(self, node: str, pod: TracePod) -> None:
        self._cpu[self._index[node]] += pod.cpu_millis
        self._ram[self._index[node]] += pod.ram_bytes

    def volume(self, uid: str, pod: TracePod) -> float:
        """Of a bound pod. A request in bytes is more of a small card than of a large one."""
        view = self._scheduler.view
        if not (pod.live and (promise := view.promise(uid))):
            return pod.volume
        held = ((view.gpu(promise.node, card), it) for card, it in promise.footprint.shares)
        return sum(
            (share.core + (100 * share.memory_bytes / gpu.memory_bytes)) / 2
            if gpu and gpu.memory_bytes
            else 100
            for gpu, share in held
        )

    def _have_room(self, pod: TracePod) -> Mask:
        return (self._cpu >= pod.cpu_millis) & (self._ram >= pod.ram_bytes)

    def _suit(self, pod: TracePod) -> Mask:
        if (key := (pod.models, pod.rules)) not in self._suitable:
            allowed = self._scheduler.view.suitable(pod.rules)
            self._suitable[key] = np.array(
                [
                    node.name in allowed and (not pod.models or node.model in pod.models)
                    for node in self._nodes
                ]
            )
        return self._suitable[key]
