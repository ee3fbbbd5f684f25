"""Tell a `Scheduler` of Kubernetes' objects."""

import re
import sys
from collections.abc import Container

import msgspec

from gpuslice.domain.demand import Demand
from gpuslice.domain.footprint import Footprint
from gpuslice.domain.gang import BOUND_UNDER
from gpuslice.domain.gang_unit import OwnerKind
from gpuslice.domain.kept_room import decode_kept
from gpuslice.domain.measured_use import decode_use
from gpuslice.domain.names import (
    KEPT_ROOM,
    MEASURED_USE,
    MOVE_TO,
    MOVED_FROM,
    QUOTA_EXEMPT,
    SLICE_RESOURCES,
)
from gpuslice.domain.offers import idle_timeout_in
from gpuslice.domain.refusal import quotes_a_refusal
from gpuslice.domain.request import RequestError
from gpuslice.domain.selectors import Selector
from gpuslice.domain.site import decode_site
from gpuslice.domain.text import is_name
from gpuslice.kube.devices import DeviceError, inventory_of
from gpuslice.kube.fit.totals import requests_of
from gpuslice.kube.full_pod import FullPod
from gpuslice.kube.gang_owners import OwnerObject, owner_of
from gpuslice.kube.gangs import membership_of, named_membership
from gpuslice.kube.jobs import Job
from gpuslice.kube.marks import ends_by, marks_of, scheduled_since, seconds_of, started_at
from gpuslice.kube.moves import consent_of, own_consent_of, replacing_controller, reserved_for
from gpuslice.kube.nodes import host_allocatable, traits_of
from gpuslice.kube.objects import Device, KubeObject, Metadata, Node, Pod
from gpuslice.kube.partitions import clearance_of, is_routed
from gpuslice.kube.pod_requests import followed, pod_requests
from gpuslice.kube.pods import demand_of
from gpuslice.kube.self_contained import is_self_contained
from gpuslice.scheduling.pods import JobTerms, MoveRequest, Replica, UnboundPod
from gpuslice.scheduling.scheduler import Scheduler

# The shortages of a node's totals that the ledger sees end.
_SHORTAGE = re.compile(
    r"Insufficient (cpu|memory|koordinator\.sh/|kubernetes\.io/gpu)|Too many pods"
)
_CLASH = re.compile(r"Insufficient |anti-affinity|free ports|no available disk|ReadWriteOncePod")
_NEWEST = 1 << 62


def feed_node(scheduler: Scheduler, node: Node) -> None:
    kept = decode_kept(node.metadata.annotations.get(KEPT_ROOM))
    scheduler.node_changed(traits_of(node), host_allocatable(node), kept)


def feed_device(scheduler: Scheduler, device: Device, now: float) -> str:
    """Returns why the Device cannot be read, if it cannot."""
    try:
        inventory, fault = inventory_of(device), ""
    except DeviceError as error:
        inventory, fault = None, str(error)
    scheduler.device_changed(device.metadata.name, inventory, fault)
    use = decode_use(device.metadata.annotations.get(MEASURED_USE))
    scheduler.use_measured(device.metadata.name, use, now)
    return fault


def feed_bound_pod(scheduler: Scheduler, pod: Pod, footprint: Footprint, now: float) -> None:
    metadata, drawn, shuns = pod.metadata, list[Selector](), list[Selector]()
    membership, replica = named_membership(metadata), None
    if isinstance(pod, FullPod):
        replica = _replica_of(pod) if footprint.shares and not footprint.fault else None
        affinity = pod.pod_affinity
        drawn = [*affinity.required, *affinity.preferred, *pod.pod_anti_affinity.preferred]
        shuns = [Selector()] if metadata.unreadable else pod.pod_anti_affinity.required
        membership = membership and membership_of(pod)
    scheduler.pod_bound(
        metadata.uid,
        footprint,
        priority=pod.spec.priority,
        ends_by=ends_by(metadata, now),
        affinity=drawn,
        shuns=shuns,
        gpu_requests=followed(pod_requests(pod), SLICE_RESOURCES) if footprint.shares else (),
        namespace=sys.intern(metadata.namespace),
        created=_created(metadata),
        started=started_at(pod),
        marks=marks_of(metadata, bound=True),
        membership=membership,
        gang_terms=metadata.annotations.get(BOUND_UNDER),
        replica=replica,
        now=now,
    )


def _replica_of(pod: FullPod) -> Replica | None:
    metadata, annotations = pod.metadata, pod.metadata.annotations
    if (controller := replacing_controller(metadata)) is None:
        return None
    try:
        demand = demand_of(pod)
    except RequestError:
        return None
    to = annotations.get(MOVE_TO)
    replica = Replica(
        controller=sys.intern(controller.uid),
        demand=demand,
        rules=pod.node_rules,
        volume_claims=pod.volume_claims,
        movable=own_consent_of(pod),
        moved_from=annotations.get(MOVED_FROM, "")[:253],
        request=None if to is None else MoveRequest(metadata.name, decode_site(to)),
    )
    return replica if demand.containers else None


def feed_namespace(scheduler: Scheduler, namespace: KubeObject) -> None:
    metadata = namespace.metadata
    exempt = metadata.labels.get(QUOTA_EXEMPT, "").lower() == "true"
    scheduler.namespace_changed(
        metadata.name,
        movable=bool(consent_of(metadata)),
        exempt=exempt,
        idle_timeout=idle_timeout_in(metadata.annotations),
    )


def feed_job(scheduler: Scheduler, job: Job) -> None:
    scheduler.job_changed(job.metadata.uid, JobTerms(job.has_own_terms) if job.is_live else None)


def feed_owner(scheduler: Scheduler, kind: OwnerKind, workload: OwnerObject) -> None:
    scheduler.owner_changed((kind, workload.metadata.key), owner_of(kind, workload))


def metadata_of(pod: UnboundPod) -> Metadata:
    return Metadata(name=pod.name, namespace=pod.namespace, uid=pod.uid)


def unbound_pod(pod: FullPod) -> UnboundPod:
    metadata, affinity, anti_affinity = pod.metadata, pod.pod_affinity, pod.pod_anti_affinity
    try:
        demand, error = demand_of(pod), ""
    except RequestError as invalid:
        demand, error = Demand(), str(invalid)
    membership, requests = None if error else membership_of(pod), requests_of(pod)
    hard = [affinity.required, anti_affinity.required, sorted(pod.host_ports)]
    if pod.spreads("DoNotSchedule"):
        hard.append(metadata.owner_references)
    return UnboundPod(
        uid=metadata.uid,
        demand=demand,
        request_error=error,
        namespace=metadata.namespace,
        name=metadata.name,
        resource_version=metadata.resource_version,
        labels=metadata.labels,
        # A priority has 32 bits, but a caller's word need not.
        priority=max(-_NEWEST, min(pod.spec.priority, _NEWEST)),
        created=_created(metadata),
        may_preempt=pod.spec.preemption_policy != "Never"
        and is_name(metadata.namespace)
        and is_name(metadata.name),
        rules=pod.node_rules,
        prefers_pods=bool(affinity.preferred or anti_affinity.preferred)
        or pod.spreads("ScheduleAnyway"),
        pod_rules=(metadata.namespace, msgspec.json.encode(hard)) if any(hard) else None,
        shuns=tuple(anti_affinity.required),
        self_contained=not error and is_self_contained(pod, requests),
        volume_claims=pod.volume_claims,
        requests=requests,
        nominated_node=pod.status.nominated_node_name,
        membership=membership,
        follows=tuple(
            (term.label_selector, term.topology_key)
            for term in affinity.required_terms
            if term.label_selector
        ),
        controller=controller.uid if (controller := replacing_controller(metadata)) else "",
        movable=own_consent_of(pod),
        marks=marks_of(metadata),
        unschedulable_since=scheduled_since(pod),
        reserved=reserved_for(pod),
        routed=bool(demand.partitions) and is_routed(pod),
        clearance=clearance_of(pod) if demand.partitions else None,
    )


def lacks_room(pod: FullPod, our_schedulers: Container[str]) -> bool | None:
    """Whether kube-scheduler's last attempt failed for want of room. None before the first."""
    condition = next((it for it in pod.status.conditions if it.type == "PodScheduled"), None)
    if condition is None:
        return None
    return condition.reason == "Unschedulable" and (
        quotes_a_refusal(condition.message)
        or (pod.spec.scheduler_name in our_schedulers and bool(_SHORTAGE.search(condition.message)))
    )


def clashes(pod: FullPod, our_schedulers: Container[str]) -> bool:
    """Whether that attempt failed for something else that an eviction can mend."""
    condition, ours = pod.unschedulable, pod.spec.scheduler_name in our_schedulers
    return bool(ours and condition and _CLASH.search(condition.message))


def _created(metadata: Metadata) -> int:
    seconds = seconds_of(metadata.creation_timestamp)
    return _NEWEST if seconds is None else int(seconds)
