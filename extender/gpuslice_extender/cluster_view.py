"""Watches that keep the scheduler current."""

import asyncio
import gc
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from gpuslice.domain.names import SCHEDULER_NAME
from gpuslice.domain.request import RequestError
from gpuslice.kube.api import Api
from gpuslice.kube.events import EventRecorder
from gpuslice.kube.feed import (
    clashes,
    feed_bound_pod,
    feed_device,
    feed_job,
    feed_namespace,
    feed_node,
    lacks_room,
    unbound_pod,
)
from gpuslice.kube.fit.inquiry import paced
from gpuslice.kube.full_pod import FullPod, LivePod
from gpuslice.kube.gangs import named_membership
from gpuslice.kube.informer import Informer
from gpuslice.kube.jobs import Job
from gpuslice.kube.objects import Device, KubeObject, Metadata, Node, VolumeClaim
from gpuslice.kube.optional import PatientInformer
from gpuslice.kube.pods import UNFINISHED, demand_of, footprint_on_node
from gpuslice.kube.resources import DEVICES, JOBS, NAMESPACES, NODES, PODS, VOLUME_CLAIMS
from gpuslice.runtime import clock
from gpuslice.runtime.process import run_together
from gpuslice.scheduling.pods import UnboundPod
from gpuslice.scheduling.scheduler import Scheduler
from gpuslice_extender.autoscaling.service import Autoscaling
from gpuslice_extender.eviction import Executor
from gpuslice_extender.gang_watch import GangWatch
from gpuslice_extender.past_use import PastUseKeeper
from gpuslice_extender.quotas import Quotas
from gpuslice_extender.resizing import Resizer

_MAX_SCHEDULER_NAMES = 64


def _is_cut_for_us(pod: FullPod, spec: UnboundPod) -> bool:
    """Whether it asks for partitions, and we are asked about it."""
    is_ours = spec.routed or pod.spec.scheduler_name == SCHEDULER_NAME
    return is_ours and bool(spec.demand.partitions)


class ClusterView:
    def __init__(
        self,
        api: Api,
        scheduler: Scheduler,
        events: EventRecorder,
        autoscaling: Autoscaling,
        executor: Executor,
        past_use: PastUseKeeper,
    ) -> None:
        self._past_use = past_use
        self._evictor = executor.evictor
        self._autoscaling = autoscaling
        self._scheduler = scheduler
        self._events = events
        self._catching_up = False
        self.synced = False
        # Those that have called us. Room is kept for no other scheduler's pods.
        self._our_schedulers = {SCHEDULER_NAME}
        # A pod that finishes leaves this selection, and so arrives as a deletion.
        self._pods = Informer(
            api, PODS, LivePod, self._pod_changed, self._pod_gone, field_selector=UNFINISHED
        )
        self._devices = Informer(api, DEVICES, Device, self._device_changed, self._device_gone)
        self._nodes = Informer(api, NODES, Node, self._node_changed, self._node_gone)
        # These only lengthen holds, so nothing waits for them.
        self._claims = Informer(
            api, VOLUME_CLAIMS, VolumeClaim, self._claim_changed, self._claim_gone
        )
        self._jobs = PatientInformer(api, JOBS, Job, partial(feed_job, scheduler), self._job_gone)
        self._namespaces = PatientInformer(
            api, NAMESPACES, KubeObject, partial(feed_namespace, scheduler), self._namespace_gone
        )
        self._quotas = Quotas(api, scheduler, events)
        self._resizer = Resizer(api, scheduler, events)
        self._gangs = GangWatch(api, scheduler)

    def why_stale(self) -> str | None:
        stale = self._pods.why_stale() or self._devices.why_stale() or self._nodes.why_stale()
        return stale or (None if self.synced else "still building its tables")

    async def run(self, why_closed: Callable[[], str | None]) -> None:
        watches = self._pods, self._devices, self._nodes, self._claims, self._namespaces, self._jobs
        jobs = self._become_ready(), self._quotas.run(why_closed), self._gangs.run(why_closed)
        await run_together(
            *jobs,
            self._resizer.run(why_closed),
            self._past_use.run(why_closed),
            *(each.run() for each in watches),
        )

    async def catch_up(self) -> None:
        """Return once the scheduler knows everything written before this call."""
        self._catching_up = True
        try:
            await asyncio.gather(
                self._pods.catch_up(), self._devices.catch_up(), self._nodes.catch_up()
            )
        finally:
            self._catching_up = False
        await self._past_use.restore()

    def asked_about(self, pod: FullPod) -> UnboundPod:
        """A pod in a call from kube-scheduler. The watch has mostly read it already."""
        if len(self._our_schedulers) < _MAX_SCHEDULER_NAMES:
            self._our_schedulers.add(pod.spec.scheduler_name)
        known, version = (
            self._scheduler.view.unbound(pod.metadata.uid),
            pod.metadata.resource_version,
        )
        unchanged = known and version and known.resource_version == version
        if known and unchanged and (known.membership or not named_membership(pod.metadata)):
            return known
        return unbound_pod(pod)

    async def _become_ready(self) -> None:
        for informer in (self._pods, self._devices, self._nodes, self._namespaces, self._jobs):
            await informer.synced.wait()
        # Gangs wait for their PodGroups anyway, but a pod must not slip past its team's max.
        await self._quotas.applied.wait()
        await self._past_use.restore()
        # Else the first decision would pay for the tables, and later ones for collecting them.
        await paced(self._scheduler.warm_up())
        gc.collect()
        gc.freeze()
        self.synced = True

    def _pod_changed(self, pod: FullPod) -> None:
        uid, now = pod.metadata.uid, clock.now()
        if pod.spec.node_name:
            self._pod_bound(pod)
        elif pod.metadata.deletion_timestamp or pod.spec.scheduling_gates:
            self._scheduler.pod_withdrawn(uid, now)
        elif (spec := self._read(pod)).asks_for_gpu or spec.membership or _is_cut_for_us(pod, spec):
            ours = self._our_schedulers
            self._scheduler.pod_pending(
                spec, lacks_room(pod, ours), now, clashes=clashes(pod, ours)
            )
            if spec.priority > 0 and spec.may_preempt and (self._catching_up or not self.synced):
                # Only another attempt tells us where kube-scheduler would let it preempt.
                self._scheduler.wake(uid, now)
        elif self._scheduler.view.is_in_a_gang(uid):
            self._scheduler.pod_withdrawn(uid, now)
        if not pod.spec.node_name:
            self._scheduler.pod_nominated(uid, pod.status.nominated_node_name)
        self._autoscaling.pod_changed(pod, ours=pod.spec.scheduler_name in self._our_schedulers)

    def _read(self, pod: FullPod) -> UnboundPod:
        spec = unbound_pod(pod)
        # Another scheduler's gang is not ours to plan. Its members count once they are bound.
        ours = pod.spec.scheduler_name in self._our_schedulers
        return spec if ours or not spec.membership else replace(spec, membership=None)

    def _pod_bound(self, pod: FullPod) -> None:
        uid, footprint, scheduler = pod.metadata.uid, footprint_on_node(pod), self._scheduler
        self._evictor.pod_changed(pod)
        if footprint.shares:  # It may have been bound before we started, or by another replica.
            with suppress(RequestError):
                scheduler.learn(
                    uid, partial(demand_of, pod), backlog=not self._pods.synced.is_set()
                )
        feed_bound_pod(self._scheduler, pod, footprint, clock.now())
        self._resizer.pod_changed(pod)
        if not footprint.fault:
            return
        if scheduler.view.promises_on(footprint.node)[uid].footprint.fault:
            outcome = f"node {footprint.node} takes no GPU pod until this pod is gone"
        else:
            outcome = "the allocation that was first seen still counts"
        self._events.warn(
            "Pod", pod.metadata, "UnreadableAllocation", f"{footprint.fault}; {outcome}"
        )

    def _pod_gone(self, key: str, uid: str) -> None:
        self._scheduler.pod_gone(uid, clock.now())
        self._autoscaling.pod_gone(key, uid)
        self._evictor.pod_gone(key)
        self._resizer.pod_gone(uid)

    def _device_changed(self, device: Device) -> None:
        if fault := feed_device(self._scheduler, device, clock.now()):
            message = f"the node takes no GPU pod, as its Device cannot be read: {fault}"
            self._events.warn(
                "Node", Metadata(name=device.metadata.name), "UnreadableDevice", message
            )

    def _device_gone(self, name: str, uid: str) -> None:
        self._scheduler.device_changed(name, None)
        self._scheduler.use_measured(name, None, clock.now())

    def _node_changed(self, node: Node) -> None:
        feed_node(self._scheduler, node)
        self._autoscaling.nodes.node_changed(node.metadata)

    def _node_gone(self, name: str, uid: str) -> None:
        self._scheduler.node_gone(name)
        self._autoscaling.nodes.node_gone(name)

    def _namespace_gone(self, name: str, uid: str) -> None:
        self._scheduler.namespace_changed(name)

    def _job_gone(self, key: str, uid: str) -> None:
        self._scheduler.job_changed(uid, None)

    def _claim_changed(self, claim: VolumeClaim) -> None:
        self._scheduler.volume_changed(claim.metadata.key, claim.provisioning_on, clock.now())

    def _claim_gone(self, key: str, uid: str) -> None:
        self._scheduler.volume_changed(key, None, clock.now())
