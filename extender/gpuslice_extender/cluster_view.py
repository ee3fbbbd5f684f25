"""Watches that keep the scheduler current."""

import asyncio
import gc
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from gpuslice.domain.names import SCHEDULER_NAME
from gpuslice.domain.request import RequestError
from gpuslice.kube.api import Api
from gpuslice.kube.events import EventRecorder
from gpuslice.kube.feed import (
    feed_bound_pod,
    feed_device,
    feed_namespace,
    feed_node,
    lacks_room,
    unbound_pod,
)
from gpuslice.kube.full_pod import FullPod, LivePod
from gpuslice.kube.gangs import named_membership
from gpuslice.kube.informer import Informer
from gpuslice.kube.objects import Device, KubeObject, Metadata, Node, VolumeClaim
from gpuslice.kube.pods import UNFINISHED, demand_of, footprint_on_node
from gpuslice.kube.resources import DEVICES, NAMESPACES, NODES, PODS, VOLUME_CLAIMS
from gpuslice.runtime.process import run_together
from gpuslice.scheduling.pods import UnboundPod
from gpuslice.scheduling.scheduler import Scheduler
from gpuslice_extender.autoscaling.service import Autoscaling
from gpuslice_extender.gang_watch import GangWatch
from gpuslice_extender.quotas import Quotas

_MAX_SCHEDULER_NAMES = 64


class ClusterView:
    def __init__(
        self, api: Api, scheduler: Scheduler, events: EventRecorder, autoscaling: Autoscaling
    ) -> None:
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
        # Nor for these, which only give consent to moves.
        self._namespaces = Informer(
            api, NAMESPACES, KubeObject, partial(feed_namespace, scheduler), self._namespace_gone
        )
        self._quotas = Quotas(api, scheduler, events)
        self._gangs = GangWatch(api, scheduler)

    def why_stale(self) -> str | None:
        stale = self._pods.why_stale() or self._devices.why_stale() or self._nodes.why_stale()
        return stale or (None if self.synced else "still building its tables")

    async def run(self, why_closed: Callable[[], str | None]) -> None:
        watches = self._pods, self._devices, self._nodes, self._claims, self._namespaces
        jobs = self._become_ready(), self._quotas.run(why_closed), self._gangs.run(why_closed)
        await run_together(*jobs, *(each.run() for each in watches))

    async def catch_up(self) -> None:
        """Return once the scheduler knows everything written before this call."""
        self._catching_up = True
        try:
            await asyncio.gather(self._pods.catch_up(), self._devices.catch_up())
        finally:
            self._catching_up = False

    def asked_about(self, pod: FullPod) -> UnboundPod:
        """A pod in a call from kube-scheduler. The watch has mostly read it already."""
        if len(self._our_schedulers) < _MAX_SCHEDULER_NAMES:
            self._our_schedulers.add(pod.spec.scheduler_name)
        known, version = self._scheduler.pods.get(pod.metadata.uid), pod.metadata.resource_version
        unchanged = known and version and known.spec.resource_version == version
        if known and unchanged and (known.spec.membership or not named_membership(pod.metadata)):
            return known.spec
        return unbound_pod(pod)

    async def _become_ready(self) -> None:
        for informer in (self._pods, self._devices, self._nodes):
            await informer.synced.wait()
        # Gangs wait for their PodGroups anyway, but a pod must not slip past its team's max.
        await self._quotas.watch.wait_until_synced()
        # Else the first decision would pay for the tables, and later ones for collecting them.
        while not self._scheduler.ledger.refresh(100):  # noqa: ASYNC110
            await asyncio.sleep(0)
        self._scheduler.ledger.placer.warm_up()
        gc.collect()
        gc.freeze()
        self.synced = True

    def _pod_changed(self, pod: FullPod) -> None:
        uid, now = pod.metadata.uid, time.monotonic()
        if pod.spec.node_name:
            self._pod_bound(pod)
        elif pod.metadata.deletion_timestamp or pod.spec.scheduling_gates:
            self._scheduler.pod_withdrawn(uid, now)
        elif (spec := self._read(pod)).asks_for_gpu or spec.membership:
            self._scheduler.pod_pending(spec, lacks_room(pod, self._our_schedulers), now)
            if spec.priority > 0 and spec.may_preempt and (self._catching_up or not self.synced):
                # Room may have been made for it, and only another attempt nominates that again.
                self._scheduler.wake(uid, now)
        elif self._scheduler.gangs.roster.gang_of(uid):
            self._scheduler.pod_withdrawn(uid, now)
        self._autoscaling.pod_changed(pod, ours=pod.spec.scheduler_name in self._our_schedulers)

    def _read(self, pod: FullPod) -> UnboundPod:
        spec = unbound_pod(pod)
        # Another scheduler's gang is not ours to plan. Its members count once they are bound.
        ours = pod.spec.scheduler_name in self._our_schedulers
        return spec if ours or not spec.membership else replace(spec, membership=None)

    def _pod_bound(self, pod: FullPod) -> None:
        uid, footprint, ledger = pod.metadata.uid, footprint_on_node(pod), self._scheduler.ledger
        if footprint.shares and self._scheduler.is_new(uid):
            # It was bound before we started, or by another replica.
            with suppress(RequestError):
                ledger.learn(demand_of(pod), backlog=not self._pods.synced.is_set())
        feed_bound_pod(self._scheduler, pod, footprint, time.monotonic())
        if not footprint.fault:
            return
        if ledger.promises_on(footprint.node)[uid].footprint.fault:
            outcome = f"node {footprint.node} takes no GPU pod until this pod is gone"
        else:
            outcome = "the allocation that was first seen still counts"
        self._events.warn(
            "Pod", pod.metadata, "UnreadableAllocation", f"{footprint.fault}; {outcome}"
        )

    def _pod_gone(self, key: str, uid: str) -> None:
        self._scheduler.pod_gone(uid, time.monotonic())
        self._autoscaling.pod_gone(key, uid)

    def _device_changed(self, device: Device) -> None:
        if fault := feed_device(self._scheduler, device):
            message = f"the node takes no GPU pod, as its Device cannot be read: {fault}"
            self._events.warn(
                "Node", Metadata(name=device.metadata.name), "UnreadableDevice", message
            )

    def _device_gone(self, name: str, uid: str) -> None:
        self._scheduler.ledger.set_inventory(name, None)

    def _node_changed(self, node: Node) -> None:
        feed_node(self._scheduler, node)
        self._autoscaling.nodes.node_changed(node.metadata)

    def _node_gone(self, name: str, uid: str) -> None:
        self._scheduler.node_gone(name)
        self._autoscaling.nodes.node_gone(name)

    def _namespace_gone(self, name: str, uid: str) -> None:
        self._scheduler.replicas.set_namespace(name, movable=False)

    def _claim_changed(self, claim: VolumeClaim) -> None:
        self._scheduler.volume_changed(claim.metadata.key, claim.provisioning_on, time.monotonic())

    def _claim_gone(self, key: str, uid: str) -> None:
        self._scheduler.volume_changed(key, None, time.monotonic())
