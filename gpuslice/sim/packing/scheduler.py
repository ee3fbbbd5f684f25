"""kube-scheduler's part of a decision, around the calls that the extender makes."""

from collections.abc import Sequence

import numpy as np

from gpuslice.domain.refusal import Refusal
from gpuslice.scheduling.ledger import Ledger
from gpuslice.scheduling.packing.levels import Mask
from gpuslice.scheduling.placer import MAX_SCORE, Placer
from gpuslice.sim.packing.trace import TraceNode, TracePod


class Scheduler:
    def __init__(self, nodes: Sequence[TraceNode], placer: Placer) -> None:
        self.ledger = Ledger(placer)
        self._nodes = nodes
        self._names = np.array([node.name for node in nodes], object)
        self._index = {node.name: index for index, node in enumerate(nodes)}
        self._cpu = np.array([node.cpu_millis or np.inf for node in nodes], np.float64)
        self._ram = np.array([node.ram_bytes or np.inf for node in nodes], np.float64)
        self._of_models: dict[frozenset[str], Mask] = {}
        self._running: dict[str, tuple[int, TracePod]] = {}
        for node in nodes:
            self.ledger.set_inventory(node.name, node.inventory)
            self.ledger.set_allocatable(node.name, (node.cpu_millis, node.ram_bytes))

    def schedule(self, uid: str, pod: TracePod) -> str | None:
        """The node that the pod is bound to, or None if it fits nowhere."""
        demand, placer = pod.demand, self.ledger.placer
        self.ledger.learn(uid, demand)
        fitting, _ = placer.filter(demand, self._candidates(pod))
        if not fitting:
            return None
        node = fitting[placer.score(demand, fitting).index(MAX_SCORE)]
        if isinstance(refusal := self.ledger.book(uid, demand, node), Refusal):
            raise AssertionError(f"filter passed {node}, which then refused: {refusal}")
        index = self._index[node]
        self._cpu[index] -= pod.cpu_millis
        self._ram[index] -= pod.ram_bytes
        self._running[uid] = index, pod
        return node

    def finish(self, uid: str) -> bool:
        """End the pod. False if it never ran."""
        if uid not in self._running:
            return False
        index, pod = self._running.pop(uid)
        self._cpu[index] += pod.cpu_millis
        self._ram[index] += pod.ram_bytes
        self.ledger.forget(uid)
        return True

    def _candidates(self, pod: TracePod) -> list[str]:
        suitable = (self._cpu >= pod.cpu_millis) & (self._ram >= pod.ram_bytes)
        if pod.models:
            if pod.models not in self._of_models:
                matches = [node.model in pod.models for node in self._nodes]
                self._of_models[pod.models] = np.array(matches)
            suitable &= self._of_models[pod.models]
        names: list[str] = self._names.compress(suitable).tolist()
        return names
