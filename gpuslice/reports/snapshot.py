"""The cluster at one moment, read from the API server into the extender's own scheduler."""

import asyncio
import dataclasses
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import TypeVar

from gpuslice.domain.attachment import Attachment
from gpuslice.domain.errors import UserError
from gpuslice.domain.node_state import NodeState
from gpuslice.domain.request import RequestError
from gpuslice.domain.steps import Steps, finish
from gpuslice.kube import past_use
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
from gpuslice.kube.marks import marks_of
from gpuslice.kube.objects import ConfigMap, Device, KubeObject, Node, Pod
from gpuslice.kube.optional import is_served
from gpuslice.kube.pods import SUCCEEDED, UNFINISHED, demand_of, footprint_on_node
from gpuslice.kube.quota_teams import resolve
from gpuslice.kube.resources import CONFIG_MAPS, DEVICES, JOBS, NAMESPACES, NODES, PODS, Resource
from gpuslice.reports.team_facts import NO_TEAMS, OF_PAST_USE, TeamFacts, TeamWatch
from gpuslice.runtime.process import run_together
from gpuslice.scheduling.patience import DEFAULT_PATIENCE, Patience
from gpuslice.scheduling.pods import UnboundPod
from gpuslice.scheduling.rehearsal import Rehearsal
from gpuslice.scheduling.view import View

P = TypeVar("P", bound=Pod)
T = TypeVar("T", bound=KubeObject)

# As it is named among what we may not list.
PAST_USE = f"the teams' past use (ConfigMap {past_use.NAME})"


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
    # Why the record of the teams' past use cannot be read.
    past_use_fault: str = ""

    def set_quotas(self, quotas: Iterable[ElasticQuota]) -> None:
        self.written[:] = quotas
        self.quotas[:] = resolve(self.written)
        self.scheduler.quotas_changed([each.quota for each in self.quotas if each.quota])

    def set_pod_group(self, kind: str, group: PodGroupObject) -> None:
        """`kind` is a key of POD_GROUPS."""
        self.scheduler.pod_group_changed(kind, group.metadata.key, pod_group_of(group))
        self.unheeded.pop(key := (kind.partition("/")[0], group.metadata.key), None)
        if warning := unheeded_fields(group, kind):
            self.unheeded[key] = warning

    @property
    def view(self) -> View:
        return self.scheduler.view

    @cached_property
    def namespaces(self) -> frozenset[str]:
        """Those that have a pod, or had one when an agent last counted."""
        cards = (gpu for name in self.devices for gpu in self.state(name).gpus)
        counted = {it.namespace for gpu in cards for it in gpu.over_grant}
        return frozenset(counted | {pod.metadata.namespace for pod in self.pods.values()})

    @cached_property
    def fair_shares(self) -> dict[str, float]:
        """By team, in percent of a card."""
        return self.fair_shares_with(())

    def fair_shares_with(self, more: Iterable[UnboundPod]) -> dict[str, float]:
        """If those pods waited too."""
        return self.view.fair_shares([*_waiting(self.pods.values()), *more])

    def state(self, node: str) -> NodeState:
        return self.view.node(node)

    @property
    def attachments(self) -> dict[str, Attachment]:
        inventories = ((name, self.state(name).inventory) for name in sorted(self.devices))
        return {name: inventory.attachment for name, inventory in inventories if inventory}


def _waiting(pods: Iterable[Pod]) -> Iterator[UnboundPod]:
    """Enough of each to tell its team, and what it would cost."""
    for pod in pods:
        metadata, spec = pod.metadata, pod.spec
        gates = (it.reason == "SchedulingGated" for it in pod.status.conditions)
        if not (spec.node_name or metadata.deletion_timestamp or any(gates)):
            with suppress(RequestError):
                yield UnboundPod(
                    uid=metadata.uid,
                    demand=demand_of(pod),
                    namespace=metadata.namespace,
                    priority=spec.priority,
                    marks=marks_of(metadata),
                )


def snapshot_of(
    nodes: Collection[Node],
    devices: Collection[Device],
    pods: Collection[Pod],
    teams: TeamFacts = NO_TEAMS,
    patience: Patience = DEFAULT_PATIENCE,
    now: float | None = None,
) -> Snapshot:
    return finish(making_snapshot(nodes, devices, pods, teams, patience, now))


def making_snapshot(
    nodes: Collection[Node],
    devices: Collection[Device],
    pods: Collection[Pod],
    teams: TeamFacts = NO_TEAMS,
    patience: Patience = DEFAULT_PATIENCE,
    now: float | None = None,
) -> Steps[Snapshot]:
    """The collections must not change between the steps."""
    at = time.time() if now is None else now
    found = past_use.record_among(teams.records, at)
    record, fault = (None, found) if isinstance(found, str) else (found, "")
    scheduler = Rehearsal(
        dataclasses.replace(patience, half_life=record.half_life) if record else patience
    )
    for namespace in teams.namespaces:
        feed_namespace(scheduler, namespace)
    for node in nodes:
        deliver(node, partial(feed_node, scheduler))
        yield
    for device in devices:
        deliver(device, partial(feed_device, scheduler, now=at))
        yield
    for pod in pods:
        if pod.spec.node_name:
            deliver(pod, lambda it: feed_bound_pod(scheduler, it, footprint_on_node(it), at))
            yield
    snapshot = Snapshot(
        {node.metadata.name: node for node in nodes},
        {device.metadata.name: device for device in devices},
        {pod.metadata.uid: pod for pod in pods},
        scheduler,
        at,
        past_use_fault=fault,
    )
    snapshot.set_quotas(teams.quotas)
    if record:
        scheduler.remember(record.as_of(at), at)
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
    patience: Patience = DEFAULT_PATIENCE,
) -> tuple[Snapshot, list[P]]:
    """`edit` may change the lists, for a cluster that is only imagined."""
    with needing_device_crd():
        devices = await list_all(api, DEVICES, Device)
    nodes, pods = await asyncio.gather(
        list_all(api, NODES, Node), list_all(api, PODS, pod_type, field_selector=UNFINISHED)
    )
    edit(nodes, devices, pods)
    forbidden = set[str]()
    snapshot = snapshot_of(nodes, devices, pods, await _read_teams(api, forbidden), patience)
    snapshot.forbidden.update(forbidden)
    if snapshot.view.any_quiet and not snapshot.quotas:  # For their idle timeouts.
        for namespace in await list_optional(api, NAMESPACES, KubeObject, snapshot):
            feed_namespace(snapshot.scheduler, namespace)
    return snapshot, pods


async def _read_teams(api: Api, forbidden: set[str]) -> TeamFacts:
    stored = {it: await list_if_allowed(api, it, QuotaObject, forbidden) for it in QUOTA_KINDS}
    if not (quotas := [read_quota(it, each) for it, some in stored.items() for each in some]):
        return TeamFacts()
    namespaces, refused = await list_if_allowed(api, NAMESPACES, KubeObject, forbidden), set[str]()
    records = await list_if_allowed(api, CONFIG_MAPS, ConfigMap, refused, selector=OF_PAST_USE)
    forbidden.update([PAST_USE] if refused else [])
    return TeamFacts(quotas, namespaces, records)


async def read_gangs(api: Api, snapshot: Snapshot) -> None:
    """Add what tells how many members each gang needs."""
    scheduler = snapshot.scheduler
    for kind, resource in POD_GROUPS.items():
        for group in await list_optional(api, resource, PodGroupObject, snapshot):
            snapshot.set_pod_group(kind, group)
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
    return await list_if_allowed(api, resource, kind, snapshot.forbidden, namespace)


async def list_if_allowed(
    api: Api,
    resource: Resource,
    kind: type[T],
    forbidden: set[str],
    namespace: str = "",
    selector: str = "",
) -> list[T]:
    try:
        return await list_all(api, resource, kind, namespace, selector)
    except ApiError as error:
        if error.status not in (403, 404):
            raise
        # The API server refuses a kind that it does not have, too.
        if error.status == 403 and await is_served(api, resource):
            forbidden.add(resource.plural.removeprefix("composite"))
        return []


async def follow_snapshots(api: Api, on_change: Callable[[Snapshot], None]) -> None:
    """Watch the cluster, and call back with a fresh snapshot at most once a second."""
    changed = asyncio.Event()
    nodes = Store(api, NODES, Node, lambda _: changed.set())
    devices = Store(api, DEVICES, Device, lambda _: changed.set())
    pods = Store(api, PODS, Pod, lambda _: changed.set(), field_selector=UNFINISHED)
    teams = TeamWatch(api, changed.set)

    async def report() -> None:
        await asyncio.gather(nodes.synced.wait(), devices.synced.wait(), pods.synced.wait())
        await teams.wait_until_synced()
        while await changed.wait():
            changed.clear()
            objects = nodes.objects.values(), devices.objects.values(), pods.objects.values()
            on_change(snapshot := snapshot_of(*objects, teams.facts))
            teams.widen_for(snapshot.view)
            await asyncio.sleep(1)

    await run_together(nodes.run(), devices.run(), pods.run(), teams.run(), report())
