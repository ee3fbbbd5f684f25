"""The pods that wait, in the order in which the scheduler would take them."""

from collections.abc import Hashable, Iterable, Iterator

from gpuslice.kube.feed import unbound_pod
from gpuslice.kube.gangs import named_membership
from gpuslice.reports.explain.dry_run import DryRun
from gpuslice.reports.explain.gangs import counts_as_member
from gpuslice.reports.explain.partitions import need_of
from gpuslice.reports.explain.pods import ExplainedPod


def waiting_in(dry_run: DryRun) -> list[ExplainedPod]:
    """Those that ask for a GPU, or belong to a gang. The oldest is first."""
    pods = [
        pod
        for pod in dry_run.pods.values()
        if not (pod.spec.node_name or pod.metadata.deletion_timestamp)
        if unbound_pod(pod).asks_for_gpu or need_of(pod) or counts_as_member(pod)
    ]
    return sorted(pods, key=lambda it: (it.metadata.creation_timestamp or "", it.metadata.key))


def in_line(
    dry_run: DryRun, pods: Iterable[ExplainedPod]
) -> Iterator[tuple[str, list[ExplainedPod]]]:
    """Single pods and whole gangs, each with the gang's name. Place each before taking the next."""
    scheduler, groups = dry_run.snapshot.scheduler, dict[tuple[str, str], list[ExplainedPod]]()
    for pod in sorted(pods, key=lambda it: -it.spec.priority):
        membership = named_membership(pod.metadata) if counts_as_member(pod) else None
        gang = " and ".join(sorted(scheduler.view.gang_names(membership))) if membership else ""
        groups.setdefault((gang, "" if gang else pod.metadata.uid), []).append(pod)
    by_first = {members[0].metadata.uid: (gang, members) for (gang, _), members in groups.items()}
    firsts = [unbound_pod(members[0]) for members in groups.values()]
    return (by_first[spec.uid] for spec in scheduler.in_line(firsts))


def kind_of(dry_run: DryRun, pod: ExplainedPod) -> Hashable:
    """Equal for pods of which the same is to be said."""
    metadata, spec = pod.metadata, unbound_pod(pod)
    if metadata.uid in dry_run.reservations or not spec.controller:
        return metadata.uid
    return spec.controller, spec.demand, spec.rules, bool(pod.spec.scheduling_gates)
