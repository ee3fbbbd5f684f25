"""The cluster at one moment, read from the API server into the extender's own scheduler."""

import asyncio
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

from gpuslice.domain.attachment import Attachment
from gpuslice.domain.errors import UserError
from gpuslice.domain.node_state import NodeState
from gpuslice.kube.api import Api, ApiError
from gpuslice.kube.elastic_quotas import (
    QUOTA_KINDS,
    ElasticQuota,
    QuotaObject,
    read_quota,
)
from gpuslice.kube.feed import (
    feed_bound_pod,
    feed_device,
    feed_job,
    feed_namespace,
    feed_node,
    feed_owner,
)
from gpuslice.kube.gang_owners import OWNERS, OwnerObject
from gpuslice.kube.gangs import (
    POD_GROUPS,
    FinishedPod,
    PodGroupObject,
    named_membership,
    pod_group_of,
    unheeded_fields,
)
from gpuslice.kube.informer import Store, deliver, list_all
from gpuslice.kube.jobs import Job, job_owner
from gpuslice.kube.objects import Device, KubeObject, Node, Pod
from gpuslice.kube.optional import is_served
from gpuslice.kube.pods import SUCCEEDED, UNFINISHED, footprint_on_node
from gpuslice.kube.quota_teams import resolve
from gpuslice.kube.quota_watch import QuotaWatch
from gpuslice.kube.resources import DEVICES, JOBS, NAMESPACES, NODES, PODS, Resource
from gpuslice.runtime.process import run_together
from gpuslice.scheduling.rehearsal import Rehearsal
from gpuslice.scheduling.view import View

P = TypeVar("P", bound=Pod)
T = TypeVar("T", bound=KubeObject)


@dataclass(frozen=True)
class Snapshot:
    nodes: dict[str, Node]
    devices: dict[str, Device]
    # Unfinished pods, by UID.
    pods: dict[str, Pod]
    scheduler: Rehearsal
    # When it was read, in seconds since 1970.
    now: float
    quotas: list[ElasticQuota] = field(default_factory=list)
    # The optional kinds of object that the cluster has, and that we may not list.
    forbidden: set[str] = field(default_factory=set)
    # By API group and NAMESPACE/NAME: the warning about a PodGroup's fields that have no effect.
    unheeded: dict[tuple[str, str], str] = field(default_factory=dict)
    # The quotas as they were read, before one overruled another.
    written: list[ElasticQuota] = field(default_factory=list)

    def set_quotas(self, quotas: Iterable[ElasticQuota]) -> None:
        self.written[:] = quotas
        self.quotas[:] = resolve(self.written)
        self.scheduler.quotas_changed([each.quota for each in self.quotas if each.quota])

    @property
    def view(self) -> View:
        return self.scheduler.view

    def state(self, node: str) -> NodeState:
        return self.view.node(node)

    @property
    def attachments(self) -> dict[str, Attachment]:
        inventories = ((name, self.state(name).inventory) for name in sorted(self.devices))
        return {name: inventory.attachment for name, inventory in inventories if inventory}


def snapshot_of(
    nodes: Collection[Node],
    devices: Collection[Device],
    pods: Collection[Pod],
    quotas: Iterable[ElasticQuota] = (),
    min_runtime: float = 0.0,
    now: float | None = None,
) -> Snapshot:
    scheduler, at = Rehearsal(min_runtime), time.time() if now is None else now
    for node in nodes:
        deliver(node, partial(feed_node, scheduler))
    for device in devices:
        deliver(device, partial(feed_device, scheduler))
    for pod in pods:
        if pod.spec.node_name:
            deliver(pod, lambda it: feed_bound_pod(scheduler, it, footprint_on_node(it), at))
    snapshot = Snapshot(
        {node.metadata.name: node for node in nodes},
        {device.metadata.name: device for device in devices},
        {pod.metadata.uid: pod for pod in pods},
        scheduler,
        at,
    )
    snapshot.set_quotas(quotas)
    return snapshot


@contextmanager
def needing_device_crd() -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        if error.status == 404:
            raise UserError(
                "this cluster has no Device CRD, so gpuslice is not installed"
            ) from None
        raise


async def read_snapshot(api: Api) -> Snapshot:
    return (await read_with_pods(api, Pod))[0]


async def read_with_pods(
    api: Api,
    pod_type: type[P],
    edit: Callable[[list[Node], list[Device], list[P]], None] = lambda *_: None,
    min_runtime: float = 0.0,
) -> tuple[Snapshot, list[P]]:
    """`edit` may change the lists, for a cluster that is only imagined."""
    with needing_device_crd():
        devices = await list_all(api, DEVICES, Device)
    nodes, pods = await asyncio.gather(
        list_all(api, NODES, Node), list_all(api, PODS, pod_type, field_selector=UNFINISHED)
    )
    edit(nodes, devices, pods)
    snapshot = snapshot_of(nodes, devices, pods, min_runtime=min_runtime)
    stored = {it: await list_optional(api, it, QuotaObject, snapshot) for it in QUOTA_KINDS}
    snapshot.set_quotas(read_quota(it, each) for it, some in stored.items() for each in some)
    return snapshot, pods


async def read_gangs(api: Api, snapshot: Snapshot) -> None:
    """Add what tells how many members each gang needs."""
    scheduler = snapshot.scheduler
    for kind, resource in POD_GROUPS.items():
        for group in await list_optional(api, resource, PodGroupObject, snapshot):
            scheduler.pod_group_changed(kind, group.metadata.key, pod_group_of(group))
            if warning := unheeded_fields(group, kind):
                snapshot.unheeded[kind.partition("/")[0], group.metadata.key] = warning
    members = {it for pod in snapshot.pods.values() if (it := named_membership(pod.metadata))}
    for namespace in sorted({it.name.partition("/")[0] for it in members}):
        for pod in await list_all(api, PODS, FinishedPod, namespace, SUCCEEDED):
            scheduler.member_succeeded(pod.metadata.uid, pod.membership)
    owners = {it for member in members for it in (member.unit.owner, member.unit.job) if it}
    for owner_kind, namespace in sorted({(kind, key.partition("/")[0]) for kind, key in owners}):
        resource = OWNERS[owner_kind].resource
        for workload in await list_optional(api, resource, OwnerObject, snapshot, namespace):
            feed_owner(scheduler, owner_kind, workload)


async def read_consents(api: Api, snapshot: Snapshot) -> None:
    """Add what namespaces and Jobs say about evictions."""
    for namespace in await list_optional(api, NAMESPACES, KubeObject, snapshot):
        feed_namespace(snapshot.scheduler, namespace)
    if any(job_owner(pod.metadata) for pod in snapshot.pods.values()):
        for job in await list_optional(api, JOBS, Job, snapshot):
            feed_job(snapshot.scheduler, job)


async def list_optional(
    api: Api, resource: Resource, kind: type[T], snapshot: Snapshot, namespace: str = ""
) -> list[T]:
    try:
        return await list_all(api, resource, kind, namespace)
    except ApiError as error:
        if error.status not in (403, 404):
            raise
        # The API server refuses a kind that it does not have, too.
        if error.status == 403 and await is_served(api, resource):
            snapshot.forbidden.add(resource.plural.removeprefix("composite"))
        return []


async def follow_snapshots(api: Api, on_change: Callable[[Snapshot], None]) -> None:
    """Watch the cluster, and call back with a fresh snapshot at most once a second."""
    changed = asyncio.Event()
    nodes = Store(api, NODES, Node, lambda _: changed.set())
    devices = Store(api, DEVICES, Device, lambda _: changed.set())
    pods = Store(api, PODS, Pod, lambda _: changed.set(), field_selector=UNFINISHED)
    quotas = QuotaWatch(api, changed.set)

    async def report() -> None:
        await asyncio.gather(nodes.synced.wait(), devices.synced.wait(), pods.synced.wait())
        await quotas.wait_until_synced()
        while await changed.wait():
            changed.clear()
            objects = nodes.objects.values(), devices.objects.values(), pods.objects.values()
            on_change(snapshot_of(*objects, quotas.objects.values()))
            await asyncio.sleep(1)

    await run_together(nodes.run(), devices.run(), pods.run(), quotas.run(), report())
