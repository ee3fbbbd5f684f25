"""What keeps a pod of the cluster waiting, whatever room there is. That is said first."""

import re
from collections.abc import Iterable

from msgspec.structs import replace

from gpuslice.domain.refusal import Cause, Refusal
from gpuslice.kube.feed import clashes, lacks_room
from gpuslice.reports.base import listed
from gpuslice.reports.explain.dry_run import DryRun
from gpuslice.reports.explain.explanation import Explanation, Verdict
from gpuslice.reports.explain.newcomer import Newcomer
from gpuslice.reports.explain.pods import ExplainedPod
from gpuslice.reports.explain.ties import ties_of

# In kube-scheduler's refusals. A gang's members may be refused for want of each other.
_OF_VOLUMES = re.compile("volume", re.IGNORECASE)
_OF_TIES = re.compile("volume|pod affinity|topology spread", re.IGNORECASE)
_MOST_QUOTED = 300


async def note_holdups(dry_run: DryRun, new: Newcomer) -> None:
    """For a single pod of the cluster. It is tried without the ties that leave it no node."""
    pod, view = new.pod, dry_run.snapshot.view
    ties = await ties_of(pod, dry_run.pods.values(), view, dry_run.reader())
    fatal = [it for it in ties if it.holdup and len(it.nodes) == len(view.node_names)]
    new.ties = [it for it in ties if it not in fatal]
    said = "" if ties else _refusal_of(pod, _OF_TIES)
    new.holdup = (
        own_holdup(pod)
        or next((it.holdup for it in fatal), "")
        or (said and f"waits, as the scheduler last said: {said}")
    )


def gang_holdup(members: Iterable[ExplainedPod]) -> str:
    for pod in members:
        if said := _refusal_of(pod, _OF_VOLUMES):
            return f"waits, as the scheduler last said of {pod.metadata.key}: {said}"
    return ""


def own_holdup(pod: ExplainedPod) -> str:
    """As its spec and its status show it."""
    if gates := [gate.name for gate in pod.spec.scheduling_gates or ()]:
        return f"waits for its scheduling {'gates' if gates[1:] else 'gate'} {listed(gates, 3)}"
    for last in (it for it in pod.status.conditions if it.type == "PodScheduled"):
        if last.reason == "SchedulerError":
            return "waits, as the scheduler's last try failed"
        if str(Refusal(Cause.BACKING_OFF)) in last.message:
            return "waits, as its workload stayed over its GPU memory grant"
    return ""


def of_its_pod(pod: ExplainedPod, holdup: str) -> str:
    """The same, to say after the name of its workload."""
    return holdup and f"has the pod {pod.metadata.key}, which {holdup}"


def _refusal_of(pod: ExplainedPod, about: re.Pattern[str]) -> str:
    """kube-scheduler's last, if it was about that and not about room."""
    last, its_own = pod.unschedulable, [pod.spec.scheduler_name]
    if last is None or lacks_room(pod, its_own) or clashes(pod, its_own):
        return ""
    said = last.message.partition(" preemption:")[0].rpartition(" nodes are available: ")[2]
    return said[:_MOST_QUOTED].rstrip(". ") if about.search(said) else ""


def cause_first(holdup: str, told: Explanation) -> Explanation:
    if not holdup or told.verdict is Verdict.REFUSED:
        return told
    summary = f"{holdup}; {'otherwise it' if told.verdict is Verdict.FITS else 'it also'}"
    return replace(
        told,
        verdict=Verdict.DOES_NOT_FIT,
        summary=f"{summary} {told.summary}",
        placements=[],
        evicts=[],
    )
