"""The pods that wait, in the order in which the scheduler would take them."""

from collections.abc import Hashable, Iterable, Iterator

from msgspec.structs import replace

from gpuslice.kube.feed import unbound_pod
from gpuslice.kube.gangs import named_membership
from gpuslice.reports.explain.dry_run import DryRun
from gpuslice.reports.explain.gangs import is_member
from gpuslice.reports.explain.pods import ExplainedPod
from gpuslice.reports.status.waiting import is_unbound, waits_for_gpu
from gpuslice_extender.webhook.kueue import QUEUE


def waits(pod: ExplainedPod) -> bool:
    """For a GPU, or with its gang."""
    return waits_for_gpu(pod) or (is_unbound(pod) and is_member(pod))


def waiting_in(dry_run: DryRun) -> list[ExplainedPod]:
    """The oldest is first."""
    pods = filter(waits, dry_run.pods.values())
    return sorted(pods, key=lambda it: (it.metadata.creation_timestamp or "", it.metadata.key))


def gang_of(dry_run: DryRun, pod: ExplainedPod) -> str:
    """Its name, which is empty for a single pod."""
    membership = named_membership(pod.metadata) if is_member(pod) else None
    return " and ".join(sorted(dry_run.snapshot.view.gang_names(membership))) if membership else ""


def in_line(
    dry_run: DryRun, pods: Iterable[ExplainedPod]
) -> Iterator[tuple[str, list[ExplainedPod]]]:
    """Single pods and whole gangs, each with the gang's name. Place each before taking the next."""
    groups = dict[tuple[str, str], list[ExplainedPod]]()
    for pod in sorted(pods, key=lambda it: -it.spec.priority):
        gang = gang_of(dry_run, pod)
        groups.setdefault((gang, "" if gang else pod.metadata.uid), []).append(pod)
    by_first = {members[0].metadata.uid: (gang, members) for (gang, _), members in groups.items()}
    firsts = [unbound_pod(members[0]) for members in groups.values()]
    return (by_first[spec.uid] for spec in dry_run.snapshot.scheduler.in_line(firsts))


def kind_of(dry_run: DryRun, pod: ExplainedPod) -> Hashable:
    """Equal for pods of which the same is to be said."""
    metadata, spec = pod.metadata, unbound_pod(pod)
    owner = next((it.uid for it in metadata.owner_references if it.controller), "")
    has_room_kept = metadata.uid in dry_run.reservations or dry_run.snapshot.view.promise(spec.uid)
    if has_room_kept or not owner or pod.spec.resource_claims:
        return metadata.uid, metadata.resource_version
    view = dry_run.snapshot.view
    teams = filter(None, map(view.team, view.teams_of(spec)))
    users = (metadata.labels.get(it.quota.user_label) for it in teams)
    last_tries = (it for it in pod.status.conditions if it.type == "PodScheduled")
    return (
        owner,
        (spec.demand, spec.request_error, frozenset(spec.requests.items())),
        (spec.priority, spec.may_preempt, replace(spec.marks, leader=False, labels=()), *users),
        (spec.rules, spec.pod_rules, spec.volume_claims, tuple(pod.disks)),
        frozenset(metadata.labels.items()) if spec.pod_rules else metadata.labels.get(QUEUE),
        (pod.spec.scheduler_name, *(gate.name for gate in pod.spec.scheduling_gates or ())),
        tuple((it.reason, it.message) for it in last_tries),
    )
