"""All that the extender does for an autoscaler. Without `--autoscaler`, it takes that back."""

from collections.abc import Callable

from gpuslice.domain import names
from gpuslice.kube.api import Api
from gpuslice.kube.autoscalers import speaks_for_itself
from gpuslice.kube.events import EventRecorder
from gpuslice.kube.full_pod import FullPod
from gpuslice.runtime.process import run_together
from gpuslice.scheduling.scheduler import Scheduler
from gpuslice_extender.autoscaling.emptier import Emptier
from gpuslice_extender.autoscaling.marks import NodeMarks, PodMarks
from gpuslice_extender.autoscaling.stand_ins import StandIns
from gpuslice_extender.eviction import Executor


class Autoscaling:
    def __init__(
        self,
        api: Api,
        scheduler: Scheduler,
        events: EventRecorder,
        executor: Executor,
        why_closed: Callable[[], str | None],
        lease: tuple[str, str] | None,
        *,
        enabled: bool,
    ) -> None:
        self._scheduler = scheduler
        self._enabled = enabled
        needs = scheduler.shortage.needs if enabled else None
        self._stand_ins = StandIns(api, needs, events, lease, why_closed)
        self._pods = PodMarks(api, why_closed, enabled=enabled)
        self.nodes = NodeMarks(api, scheduler.view, why_closed, enabled=enabled)
        self._emptier = Emptier(api, scheduler, events, executor, why_closed)

    def pod_changed(self, pod: FullPod, *, ours: bool) -> None:
        """After the scheduler has been told. `ours` is whether its scheduler calls us."""
        uid, scheduler = pod.metadata.uid, self._scheduler
        promise = scheduler.view.promise(uid) if self._enabled and pod.spec.node_name else None
        has_slices = bool(promise and promise.footprint.occupies_node)
        pending = scheduler.view.unbound(uid) if self._enabled else None
        may_get_stand_in = bool(
            pending
            and pending.asks_for_gpu
            and (ours or names.HAS_SLICES in pod.metadata.labels)
            and not speaks_for_itself(pod)
        )
        self._stand_ins.pod_changed(pod, may_get_stand_in=may_get_stand_in)
        self._pods.pod_changed(pod, has_slices=has_slices, may_get_stand_in=may_get_stand_in)

    def pod_gone(self, key: str, uid: str) -> None:
        self._stand_ins.pod_gone(key, uid)
        self._pods.pod_gone(key)

    async def run(self) -> None:
        emptying = [self._emptier.run(self.nodes.kept_by_others)] if self._enabled else []
        await run_together(self._stand_ins.run(), self._pods.run(), self.nodes.run(), *emptying)
