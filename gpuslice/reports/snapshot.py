"""The cluster at one moment, read from the API server into the extender's own scheduler."""

import asyncio
from collections.abc import Callable, Collection
from dataclasses import dataclass
from math import inf
from typing import TypeVar

from gpuslice.domain.attachment import Attachment
from gpuslice.domain.errors import UserError
from gpuslice.domain.node_state import NodeState
from gpuslice.kube.api import Api, ApiError
from gpuslice.kube.feed import feed_device, feed_node
from gpuslice.kube.informer import Store, list_all
from gpuslice.kube.objects import Device, Node, Pod
from gpuslice.kube.pods import UNFINISHED, footprint_on_node
from gpuslice.kube.resources import DEVICES, NODES, PODS
from gpuslice.runtime.process import run_together
from gpuslice.scheduling.ledger import Ledger
from gpuslice.scheduling.placer import Placer
from gpuslice.scheduling.scheduler import Scheduler

P = TypeVar("P", bound=Pod)


@dataclass(frozen=True)
class Snapshot:
    nodes: dict[str, Node]
    devices: dict[str, Device]
    # Unfinished pods, by UID.
    pods: dict[str, Pod]
    scheduler: Scheduler

    @property
    def ledger(self) -> Ledger:
        return self.scheduler.ledger

    def state(self, node: str) -> NodeState:
        return self.ledger.placer.node(node)

    @property
    def attachments(self) -> dict[str, Attachment]:
        inventories = ((name, self.state(name).inventory) for name in sorted(self.devices))
        return {name: inventory.attachment for name, inventory in inventories if inventory}


def snapshot_of(
    nodes: Collection[Node], devices: Collection[Device], pods: Collection[Pod]
) -> Snapshot:
    # Nobody else waits for it, so its searches need no bound.
    scheduler = Scheduler(Placer(), steps_per_call=inf)
    for node in nodes:
        feed_node(scheduler, node)
    for device in devices:
        feed_device(scheduler, device)
    for pod in pods:
        if pod.spec.node_name:
            scheduler.pod_bound(
                pod.metadata.uid,
                footprint_on_node(pod),
                priority=pod.spec.priority,
                terminating=bool(pod.metadata.deletion_timestamp),
            )
    return Snapshot(
        {node.metadata.name: node for node in nodes},
        {device.metadata.name: device for device in devices},
        {pod.metadata.uid: pod for pod in pods},
        scheduler,
    )


async def read_snapshot(api: Api) -> Snapshot:
    return snapshot_of(*await read_objects(api, Pod))


async def read_objects(api: Api, pod_type: type[P]) -> tuple[list[Node], list[Device], list[P]]:
    try:
        devices = await list_all(api, DEVICES, Device)
    except ApiError as error:
        if error.status == 404:
            raise UserError(
                "this cluster has no Device CRD, so gpuslice is not installed"
            ) from None
        raise
    nodes, pods = await asyncio.gather(
        list_all(api, NODES, Node), list_all(api, PODS, pod_type, field_selector=UNFINISHED)
    )
    return nodes, devices, pods


async def follow_snapshots(api: Api, on_change: Callable[[Snapshot], None]) -> None:
    """Watch the cluster, and call back with a fresh snapshot at most once a second."""
    changed = asyncio.Event()
    nodes = Store(api, NODES, Node, lambda _: changed.set())
    devices = Store(api, DEVICES, Device, lambda _: changed.set())
    pods = Store(api, PODS, Pod, lambda _: changed.set(), field_selector=UNFINISHED)

    async def report() -> None:
        await asyncio.gather(nodes.synced.wait(), devices.synced.wait(), pods.synced.wait())
        while await changed.wait():
            changed.clear()
            on_change(
                snapshot_of(nodes.objects.values(), devices.objects.values(), pods.objects.values())
            )
            await asyncio.sleep(1)

    await run_together(nodes.run(), devices.run(), pods.run(), report())
