"""kube-scheduler with its queue: it tries a pod when that is new or woken, or room may help."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass

from msgspec.structs import replace

from gpuslice.domain.refusal import Refusal
from gpuslice.domain.site import Site
from gpuslice.scheduling.pods import UnboundPod
from gpuslice.scheduling.scheduler import Scheduler
from gpuslice.sim.fill.hosts import Hosts
from gpuslice.sim.fill.kube_scheduler import choose_node
from gpuslice.sim.workload.trace import TracePod


@dataclass(slots=True)
class _Pod:
    spec: UnboundPod
    request: TracePod
    # The order of creation.
    serial: int
    # Where its CPU and RAM are counted. A member of a gang has a node before it is bound.
    node: str | None = None

    @property
    def kind(self) -> Hashable:
        return self.request, self.spec.namespace, self.spec.priority, self.spec.may_preempt


class KubeScheduler:
    def __init__(
        self,
        scheduler: Scheduler,
        hosts: Hosts,
        on_bound: Callable[[UnboundPod, float], None],
    ) -> None:
        self._scheduler = scheduler
        self._hosts = hosts
        self._on_bound = on_bound
        self._pods: dict[str, _Pod] = {}
        self._created = 0
        self._queue: dict[str, _Pod] = {}
        # The single pods that found no node, by kind and then in the order in which they failed.
        self._refused: dict[Hashable, dict[str, _Pod]] = {}
        self._room_was_freed = False

    def create(self, spec: UnboundPod, request: TracePod, now: float) -> None:
        self._created += 1
        self._pods[spec.uid] = self._queue[spec.uid] = _Pod(spec, request, self._created)
        self._scheduler.pod_pending(spec, None, now)

    def delete(self, uid: str, now: float) -> None:
        pod = self._pods.pop(uid)
        self._queue.pop(uid, None)
        self._no_longer_refused(pod)
        self._let_go(pod)
        self._scheduler.pod_gone(uid, now)

    def wake(self, uid: str, nominated_node: str | None) -> None:
        if (pod := self._pods.get(uid)) and self._scheduler.view.unbound(uid):
            if nominated_node is not None:
                pod.spec = replace(pod.spec, nominated_node=nominated_node)
            if not pod.node:
                self._queue[uid] = pod

    def show_reservation(self, uid: str, site: Site | None, now: float) -> None:
        """In the pod's status, which the scheduler then sees."""
        if (pod := self._pods.get(uid)) and self._scheduler.view.unbound(uid):
            pod.spec = replace(pod.spec, reserved=site)
            self._scheduler.track(pod.spec, now)

    def bind_ended(self, uid: str, now: float, *, bound: bool) -> None:
        """For a member that has waited in bind for its gang."""
        if (pod := self._pods.get(uid)) and bound:
            self._on_bound(pod.spec, now)
        elif pod:
            self._let_go(pod)
            self._queue[uid] = pod

    def run(self, now: float) -> bool:
        """Whether it had any pod to try."""
        if freed := self._room_was_freed:
            self._room_was_freed = False
            self._queue_those_not_woken()
        queue, self._queue = self._queue, {}
        for pod in sorted(queue.values(), key=lambda it: (-it.spec.priority, it.serial)):
            if pod.spec.uid in self._pods and not pod.node:
                self._attempt(pod, now)
                # What has let one pod of a kind in may do for the next.
                self._room_was_freed |= freed and self._has_room(pod)
        return bool(queue)

    def _queue_those_not_woken(self) -> None:
        """The core wakes a GPU pod that fits, but not one that could now evict, nor any other."""
        view = self._scheduler.view
        for alike in self._refused.values():
            spec = next(iter(alike.values())).spec
            if not spec.asks_for_gpu or (spec.may_preempt and view.any_pod_below(spec.priority)):
                first = next((it for it in alike.values() if not self._has_room(it)), None)
                self._queue |= {first.spec.uid: first} if first else {}

    def _has_room(self, pod: _Pod) -> bool:
        return self._scheduler.view.has_room(pod.spec.uid)

    def _attempt(self, pod: _Pod, now: float) -> None:
        scheduler, spec, offered = self._scheduler, pod.spec, self._hosts.offered(pod.request)
        node = None
        if spec.nominated_node and spec.nominated_node in offered:
            node = choose_node(scheduler, spec, [spec.nominated_node], now)
        if offered and node is None:
            node = choose_node(scheduler, spec, offered, now)
        if node is None:
            too_full = self._hosts.too_full(pod.request)
            scheduler.pod_pending(spec, bool(offered or too_full), now)
            if not spec.membership:
                self._refused.setdefault(pod.kind, {})[spec.uid] = pod
            may_preempt = spec.may_preempt and scheduler.view.any_pod_below(spec.priority)
            if too_full and spec.asks_for_gpu and may_preempt:  # Filter never sees those nodes.
                scheduler.preempt(spec, dict.fromkeys(too_full, frozenset()), now)
            return
        outcome = scheduler.bind(spec, node, now)
        if isinstance(outcome, Refusal):
            self._queue[spec.uid] = pod
            return
        self._no_longer_refused(pod)
        self._hosts.take(node, pod.request)
        pod.node = node
        if outcome is not None:
            self._on_bound(spec, now)

    def _let_go(self, pod: _Pod) -> None:
        if pod.node:
            self._hosts.give_back(pod.node, pod.request)
            pod.node, self._room_was_freed = None, True

    def _no_longer_refused(self, pod: _Pod) -> None:
        alike = self._refused.get(pod.kind, {})
        if alike.pop(pod.spec.uid, None) and not alike:
            del self._refused[pod.kind]
