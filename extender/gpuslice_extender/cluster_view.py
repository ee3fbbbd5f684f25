"""Watches that keep the ledger current."""

import asyncio
from contextlib import suppress

from gpuslice.domain.request import RequestError
from gpuslice.kube.api import Api
from gpuslice.kube.devices import DeviceError, inventory_of
from gpuslice.kube.events import EventRecorder
from gpuslice.kube.informer import Informer
from gpuslice.kube.nodes import host_allocatable
from gpuslice.kube.objects import Device, Metadata, Node, Pod
from gpuslice.kube.pods import UNFINISHED, demand_of, footprint_on_node
from gpuslice.kube.resources import DEVICES, NODES, PODS
from gpuslice.runtime.process import run_together
from gpuslice.scheduling.ledger import Ledger
from gpuslice_extender.preemption.nominations import Nominations
from gpuslice_extender.waker import Waker


class ClusterView:
    def __init__(
        self,
        api: Api,
        ledger: Ledger,
        waker: Waker,
        nominations: Nominations,
        events: EventRecorder,
    ) -> None:
        self._nominations = nominations
        self._ledger = ledger
        self._waker = waker
        self._events = events
        self._catching_up = False
        # A pod that finishes leaves this selection, and so arrives as a deletion.
        self._pods = Informer(
            api, PODS, Pod, self._pod_changed, self._pod_gone, field_selector=UNFINISHED
        )
        self._devices = Informer(api, DEVICES, Device, self._device_changed, self._device_gone)
        self._nodes = Informer(api, NODES, Node, self._node_changed, self._node_gone)

    @property
    def synced(self) -> bool:
        return all(each.synced.is_set() for each in (self._pods, self._devices, self._nodes))

    def why_stale(self) -> str | None:
        return self._pods.why_stale() or self._devices.why_stale() or self._nodes.why_stale()

    async def run(self) -> None:
        await run_together(self._pods.run(), self._devices.run(), self._nodes.run())

    async def catch_up(self) -> None:
        """Return once the ledger holds everything written before this call."""
        self._catching_up = True
        try:
            await asyncio.gather(self._pods.catch_up(), self._devices.catch_up())
        finally:
            self._catching_up = False

    def _pod_changed(self, pod: Pod) -> None:
        uid = pod.metadata.uid
        if pod.spec.node_name:
            self._waker.forget(uid)
            claim = footprint_on_node(pod)
            if claim.shares and self._ledger.is_new(uid):
                self._learn(pod)
            self._ledger.observe(uid, claim)
            self._nominations.pod_bound(pod, holds_gpu=bool(claim.shares))
            if claim.fault:
                self._report_allocation(pod, claim.fault)
        elif pod.unschedulable and (self._catching_up or not self.synced):
            self._adopt_waiting(pod)

    def _learn(self, pod: Pod) -> None:
        """A pod that was bound before we started, or by another replica."""
        with suppress(RequestError):
            backlog = not self._pods.synced.is_set()
            self._ledger.learn(pod.metadata.uid, demand_of(pod), backlog=backlog)

    def _report_allocation(self, pod: Pod, fault: str) -> None:
        node = pod.spec.node_name
        if self._ledger.footprints_on(node)[pod.metadata.uid].fault:
            outcome = f"node {node} takes no GPU pod until this pod is gone"
        else:
            outcome = "the allocation that was first seen still counts"
        self._events.warn("Pod", pod.metadata, "UnreadableAllocation", f"{fault}; {outcome}")

    def _adopt_waiting(self, pod: Pod) -> None:
        """An earlier extender refused this pod, and room may have appeared since."""
        try:
            self._waker.remember(pod.metadata, demand_of(pod))
        except RequestError:
            return
        if pod.spec.priority > 0:
            # Room may have been made for it, and only another try reserves that again.
            self._waker.wake_soon(pod.metadata.uid)

    def _pod_gone(self, key: str, uid: str) -> None:
        self._waker.forget(uid)
        self._ledger.forget(uid)
        self._nominations.pod_gone(uid)

    def _device_changed(self, device: Device) -> None:
        name = device.metadata.name
        try:
            self._ledger.set_inventory(name, inventory_of(device))
        except DeviceError as error:
            self._ledger.set_inventory(name, None, str(error))
            message = f"the node takes no GPU pod, as its Device cannot be read: {error}"
            self._events.warn("Node", Metadata(name=name), "UnreadableDevice", message)

    def _device_gone(self, name: str, uid: str) -> None:
        self._ledger.set_inventory(name, None)

    def _node_changed(self, node: Node) -> None:
        self._ledger.set_allocatable(node.metadata.name, host_allocatable(node))

    def _node_gone(self, name: str, uid: str) -> None:
        self._ledger.set_allocatable(name, None)
