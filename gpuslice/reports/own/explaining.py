"""`explain` for a user who may read only the pod and its namespace's GpuReport."""

import asyncio
import time
from collections.abc import Sequence

from msgspec.structs import replace

from gpuslice.kube.api import Api
from gpuslice.kube.informer import list_all
from gpuslice.kube.objects import Pod
from gpuslice.kube.pods import UNFINISHED
from gpuslice.kube.resources import PODS
from gpuslice.kube.salvage import decode_object
from gpuslice.reports.base import counted, listed
from gpuslice.reports.explain.explanation import Explanation, Spot, Verdict
from gpuslice.reports.explain.line import waits
from gpuslice.reports.explain.manifests import WorkloadObject
from gpuslice.reports.explain.pods import ExplainedPod, belongs_to
from gpuslice.reports.explain.subjects import Answer, as_bound, find_subject
from gpuslice.reports.own.prospects import Outlook, outlook
from gpuslice.reports.own.reading import MOST_KINDS, age_of, find_report
from gpuslice.reports.own.stored import Alike, NamespaceReport, short_uid

# For a new pod to be explained.
PATIENCE_SECONDS = 15.0
_LOOK_AGAIN_SECONDS = 0.5


async def explain_own(api: Api, reference: str, namespace: str) -> Answer:
    found = await find_subject(api, reference, namespace)
    if isinstance(found, Explanation):
        return Answer([found])
    if isinstance(found, WorkloadObject):
        return await _workload(api, found, namespace)
    pod = decode_object(found, ExplainedPod)
    if not pod.spec.node_name:
        (told,) = await _waiting(api, [pod])
        # It may have started while the reporter was given time.
        body = await api.find(PODS, pod.metadata.name, pod.metadata.namespace)
        if not (body and (pod := decode_object(body, ExplainedPod)).spec.node_name):
            return Answer([told])
    return Answer([_bound(pod, await find_report(api, pod.metadata.namespace))])


async def _workload(api: Api, workload: WorkloadObject, namespace: str) -> Answer:
    every = await list_all(api, PODS, ExplainedPod, namespace, UNFINISHED)
    pods = [
        it
        for it in every
        if belongs_to(it, workload.kind, workload.name) and not it.metadata.deletion_timestamp
    ]
    if unbound := [it for it in pods if not it.spec.node_name]:
        count = f"{len(unbound):,} of its {counted(len(pods), 'pod')} waiting"
        return Answer([*await _waiting(api, unbound)], [f"{workload.title} has {count}."])
    if not pods:
        why = f"kubectl describe {workload.kind.lower()} {workload.name} tells why"
        return Answer([], [f"{workload.title} has no pod that runs or waits; {why}."])
    where = listed(sorted({it.spec.node_name for it in pods}), 5)
    summary = f"has {counted(len(pods), 'pod')} bound, on {where}"
    return Answer([Explanation(subject=workload.title, verdict=Verdict.BOUND, summary=summary)])


def _bound(pod: ExplainedPod, report: NamespaceReport | None) -> Explanation:
    nodes = report.usage.nodes if report and not age_of(report.at).stale else []
    spots = [
        Spot(
            node=node.name,
            minor=card.minor,
            uuid=card.uuid,
            core=it.core,
            memory_bytes=it.memory_bytes,
        )
        for node in nodes
        if node.name == pod.spec.node_name
        for card in node.cards
        for it in card.pods
        if it.name == pod.metadata.name and report and _is_older(pod, report)
    ]
    return replace(as_bound(pod), placements=spots)


def _is_older(pod: Pod, report: NamespaceReport) -> bool:
    """Or else the report tells of an earlier pod of its name."""
    return (pod.metadata.creation_timestamp or "") <= age_of(report.at).time


async def _waiting(api: Api, pods: Sequence[ExplainedPod]) -> list[Outlook]:
    """One of each kind among these pods of one namespace. The reporter gets time for new ones."""
    deadline = time.monotonic() + PATIENCE_SECONDS * any(map(waits, pods))
    while True:
        report = await find_report(api, pods[0].metadata.namespace)
        groups = {uid: it for it in report.waiting for uid in it.places} if report else {}
        found = [(pod, groups.get(short_uid(pod.metadata.uid))) for pod in pods]
        is_told = any(group and group.told for _, group in found)
        if is_told or time.monotonic() > deadline or (report and age_of(report.at).stale):
            break
        await asyncio.sleep(_LOOK_AGAIN_SECONDS)
    firsts = {id(group): (pod, group) for pod, group in reversed(found)}
    chosen = sorted(firsts.values(), key=lambda it: not (it[1] and it[1].told))
    return [_outlook(report, *it) for it in chosen[:MOST_KINDS]]


def _outlook(report: NamespaceReport | None, pod: Pod, group: Alike | None) -> Outlook:
    told, subject = group and group.told, f"pod {pod.metadata.key}"
    said = replace(told.explanation, subject=subject) if told else _unexplained(subject, pod)
    if told and age_of(told.at).stale:
        said.warnings = [f"This explanation is out of date. {_last_said(pod)}", *said.warnings]
    return outlook(
        said,
        pod,
        place=group.places[short_uid(pod.metadata.uid)] if group else 0,
        of=report.in_line if report else 0,
        teams=report.usage.teams if report else (),
        waits=report.recent_waits if report else (),
        age=age_of(told.at if told else report.at) if report else None,
    )


def _last_said(pod: Pod) -> str:
    tried = [it.message for it in pod.status.conditions if it.type == "PodScheduled"]
    return f"The scheduler last said: {tried[0]}" if tried else "No scheduler has tried it yet."


def _unexplained(subject: str, pod: Pod) -> Explanation:
    return Explanation(
        subject=subject,
        verdict=Verdict.DOES_NOT_FIT,
        summary="waits, and the namespace's GpuReport does not say why",
        advice=[
            _last_said(pod),
            "The report explains only pods that ask for a GPU. If this one does, try again in a "
            "minute, and then ask an administrator whether gpuslice-reporter runs.",
        ],
    )
