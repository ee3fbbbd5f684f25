"""kube-scheduler's part of a decision, around the calls that it makes of the extender."""

from collections.abc import Sequence

import numpy as np

from gpuslice.domain.node_rules import NodeTraits
from gpuslice.domain.refusal import Refusal
from gpuslice.scheduling.packing.levels import Mask
from gpuslice.scheduling.placer import Placer
from gpuslice.scheduling.pods import UnboundPod
from gpuslice.scheduling.scheduler import Scheduler
from gpuslice.sim.packing.trace import TraceNode, TracePod


class SimulatedKubeScheduler:
    def __init__(self, nodes: Sequence[TraceNode], placer: Placer) -> None:
        self.scheduler = Scheduler(placer)
        self._nodes = nodes
        self._names = np.array([node.name for node in nodes], object)
        self._index = {node.name: index for index, node in enumerate(nodes)}
        self._cpu = np.array([node.cpu_millis or np.inf for node in nodes], np.float64)
        self._ram = np.array([node.ram_bytes or np.inf for node in nodes], np.float64)
        self._of_models: dict[frozenset[str], Mask] = {}
        self._running: dict[str, tuple[int, TracePod]] = {}
        for node in nodes:
            self.scheduler.ledger.set_inventory(node.name, node.inventory)
            self.scheduler.node_changed(
                NodeTraits(name=node.name), (node.cpu_millis, node.ram_bytes)
            )

    def schedule(self, uid: str, pod: TracePod) -> str | None:
        """The node that the pod is bound to, or None if it fits nowhere."""
        scheduler, spec = self.scheduler, UnboundPod(uid=uid, demand=pod.demand)
        fitting, _ = scheduler.filter(spec, self._candidates(pod), 0, pick=True)
        if not fitting:
            scheduler.pod_gone(uid, 0)
            return None
        (node,) = fitting
        if isinstance(refusal := scheduler.bind(spec, node, 0), Refusal):
            raise AssertionError(f"filter passed {node}, which then refused: {refusal}")
        scheduler.pod_bound(uid, scheduler.ledger.promises_on(node)[uid].footprint)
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
        self.scheduler.pod_gone(uid, 0)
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
