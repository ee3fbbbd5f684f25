"""kube-scheduler's part of a decision, around the calls that it makes of the extender."""

from collections.abc import Sequence

from gpuslice.domain.refusal import Refusal
from gpuslice.scheduling.placer import Placer
from gpuslice.scheduling.pods import UnboundPod
from gpuslice.scheduling.scheduler import Scheduler
from gpuslice.sim.fill.hosts import Hosts
from gpuslice.sim.workload.trace import TraceNode, TracePod


def choose_node(
    scheduler: Scheduler, spec: UnboundPod, offered: Sequence[str], now: float
) -> str | None:
    """The pod's own preferences count for more than the extender's score."""
    fitting, _ = scheduler.filter(spec, offered, now, pick=True)
    if len(fitting) < 2:
        return fitting[0] if fitting else None
    liking = scheduler.view.suitable(spec.rules)
    scores = dict(zip(fitting, scheduler.prioritize(spec, fitting, now), strict=True))
    return max(fitting, key=lambda node: (liking[node], scores[node]))


class SimulatedKubeScheduler:
    """It tries each pod once, and no time passes."""

    def __init__(self, nodes: Sequence[TraceNode], placer: Placer) -> None:
        self.scheduler = Scheduler(placer)
        self._hosts = Hosts(nodes, self.scheduler)
        self._running: dict[str, tuple[str, TracePod]] = {}

    def schedule(self, uid: str, pod: TracePod) -> str | None:
        """The node that the pod is bound to, or None if it fits nowhere."""
        scheduler, spec = self.scheduler, UnboundPod(uid=uid, demand=pod.demand, rules=pod.rules)
        if (node := choose_node(scheduler, spec, self._hosts.offered(pod), 0)) is None:
            scheduler.pod_gone(uid, 0)
            return None
        if isinstance(refusal := scheduler.bind(spec, node, 0), Refusal):
            raise AssertionError(f"filter passed {node}, which then refused: {refusal}")
        scheduler.pod_bound(uid, scheduler.view.promises_on(node)[uid].footprint)
        self._hosts.take(node, pod)
        self._running[uid] = node, pod
        return node

    def volume(self, uid: str) -> float:
        """What the pod holds, in percent of a GPU."""
        return self._hosts.volume(uid, self._running[uid][1]) if uid in self._running else 0.0

    def finish(self, uid: str) -> bool:
        """End the pod. False if it never ran."""
        if uid not in self._running:
            return False
        self._hosts.give_back(*self._running.pop(uid))
        self.scheduler.pod_gone(uid, 0)
        return True
