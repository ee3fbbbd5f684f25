"""Whether a pod may have a new size, and the largest that it could have."""

import asyncio
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from gpuslice.domain.allocation import peak_shares
from gpuslice.domain.gang_topology import KUEUE_WORKLOAD
from gpuslice.domain.quantity import GI, MI, exact_bytes
from gpuslice.domain.resize import Resize, Wish, amounts_of
from gpuslice.kube.api import Api
from gpuslice.kube.full_pod import FullPod
from gpuslice.kube.informer import list_all
from gpuslice.kube.limit_ranges import LimitRange
from gpuslice.kube.objects import Pod
from gpuslice.kube.pods import UNFINISHED
from gpuslice.kube.resize_limits import (
    growth_of,
    quota_objections,
    range_objections,
)
from gpuslice.kube.resizes import record_on
from gpuslice.kube.resource_quotas import Quota, scope_of
from gpuslice.kube.resources import LIMIT_RANGES, PODS, RESOURCE_QUOTAS
from gpuslice.scheduling.scheduler import Scheduler
from gpuslice_extender.webhook import kueue


@dataclass(frozen=True)
class Bounds:
    scheduler: Scheduler
    pod: FullPod
    current: Resize
    ranges: Sequence[LimitRange] = ()
    quotas: Sequence[Quota] = ()
    resized: Sequence[FullPod] = ()

    @classmethod
    async def read(cls, api: Api, scheduler: Scheduler, pod: FullPod, current: Resize) -> "Bounds":
        namespace = pod.metadata.namespace
        ranges, quotas = await asyncio.gather(
            list_all(api, LIMIT_RANGES, LimitRange, namespace),
            list_all(api, RESOURCE_QUOTAS, Quota, namespace),
        )
        pods = await list_all(api, PODS, FullPod, namespace, UNFINISHED) if quotas else []
        resized = [it for it in pods if record_on(it)]
        return cls(scheduler, pod, current, ranges, quotas, resized)

    def objection(self, wish: Wish) -> str:
        return next(filter(None, self._objections(wish)), "")

    def what_would_fit(self, wish: Wish) -> str:
        """To follow an objection. It is empty unless the wish is to grow."""
        slices = self.current.grant_for(wish).slices
        size, core = max(it.memory_bytes for it in slices), slices[0].core
        most = []
        if wish.memory_bytes > size:
            sizes = range(size + MI - size % MI, wish.memory_bytes + 1, MI)
            alone = replace(wish, core=0)
            fit = bisect_left(sizes, True, key=lambda it: self._is_refused(alone, memory_bytes=it))
            largest = sizes[fit - 1] if fit else size
            rounded = largest - largest % GI
            most.append(f"--memory {exact_bytes(rounded if rounded > size else largest)}")
        if wish.core > core:
            cores, alone = range(core + 1, wish.core + 1), replace(wish, memory_bytes=0)
            fit = bisect_left(cores, True, key=lambda it: self._is_refused(alone, core=it))
            most.append(f"--core {core + fit}")
        return f"; the most that would fit is {' or '.join(most)}" if most else ""

    def _is_refused(self, wish: Wish, **amount: int) -> bool:
        return bool(self.objection(replace(wish, **amount)))

    def _objections(self, wish: Wish) -> Iterator[str]:
        pod, sizes = self.pod, self._sizes(self.pod)
        granted = self.current.granting(wish)
        final = granted.confirmed()
        for kind, before, after in (
            ("Container", [self.current.grant_for(wish)], [final.grant_for(wish)]),
            ("Pod", self.current.grants, final.grants),
        ):
            amounts = amounts_of(before, sizes), amounts_of(after, sizes)
            yield from range_objections(self.ranges, kind, *amounts)
        more = growth_of(pod, sizes, granted.grants) - growth_of(pod, sizes)
        grown = [(scope_of(it), growth_of(it, self._sizes(it))) for it in self.resized]
        yield from quota_objections(self.quotas, scope_of(pod), more, grown)
        if more and (
            KUEUE_WORKLOAD in pod.metadata.annotations or kueue.QUEUE in pod.metadata.labels
        ):
            yield "Kueue has admitted it at its first size, and would not count any more"
        yield self.scheduler.resizes.objection(pod.metadata.uid, peak_shares(granted.grants))

    def _sizes(self, pod: Pod) -> dict[str, int]:
        return {
            it.uuid: it.memory_bytes for it in self.scheduler.view.node(pod.spec.node_name).gpus
        }
