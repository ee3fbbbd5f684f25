"""What `explain` is asked about: a pod or workload in the cluster, or the objects of a file."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from msgspec.structs import replace

from gpuslice.domain.errors import UserError
from gpuslice.domain.request import RequestError
from gpuslice.domain.text import is_name
from gpuslice.kube import resources
from gpuslice.kube.api import Api, ApiError
from gpuslice.kube.autoscalers import is_stand_in
from gpuslice.kube.objects import Pod
from gpuslice.kube.salvage import decode_object
from gpuslice.reports.autoscaling.stand_ins import autoscaler_advice
from gpuslice.reports.base import listed
from gpuslice.reports.explain.change import Change
from gpuslice.reports.explain.dry_run import DryRun
from gpuslice.reports.explain.explanation import (
    Explanation,
    Verdict,
    asked_by,
    held_back,
    outcome,
    refused,
    spots_of,
)
from gpuslice.reports.explain.gangs import is_member, try_gang
from gpuslice.reports.explain.holdups import cause_first, gang_holdup, note_holdups, own_holdup
from gpuslice.reports.explain.line import waiting_in
from gpuslice.reports.explain.manifests import Manifest, WorkloadObject, title_of, workload_of
from gpuslice.reports.explain.newcomer import Newcomer
from gpuslice.reports.explain.obstacles import with_reasons
from gpuslice.reports.explain.other_schedulers import waits_for_another
from gpuslice.reports.explain.pods import ExplainedPod, belongs_to, deployment_of
from gpuslice.reports.explain.what_if import settle
from gpuslice.reports.explain.workloads import WorkloadExplainer
from gpuslice.reports.history import last_eviction
from gpuslice.reports.moves.plans import move_advice
from gpuslice.reports.own.reading import with_prospects
from gpuslice.reports.snapshot import Snapshot, read_snapshot
from gpuslice.scheduling.plan import Protection
from gpuslice_extender.webhook.kueue import queue_objection

_POD_NAMES = ("pod", "pods", "po")
# As kubectl takes them: singular, plural or short, and with or without the group.
_KINDS = {
    f"{name}{suffix}": resource
    for resource, short in (
        (resources.DEPLOYMENTS, "deploy"),
        (resources.STATEFUL_SETS, "sts"),
        (resources.REPLICA_SETS, "rs"),
        (resources.DAEMON_SETS, "ds"),
        (resources.JOBS, "job"),
        (resources.CRON_JOBS, "cj"),
    )
    for name in (resource.plural[:-1], resource.plural, short)
    for suffix in ("", f".{resource.prefix.split('/')[2]}")
}
_MAX_SKIPPED_NAMED = 30


@dataclass(frozen=True)
class Answer:
    explanations: list[Explanation]
    # Sentences about what was assumed, and what got no explanation.
    skipped: list[str] = field(default_factory=list)


async def explain_change(api: Api, change: Change) -> Answer:
    """A replacement is newer than the pods that wait already, and so comes after its equals."""
    dry_run = await DryRun.read(api, change)
    waiting = [
        it
        for it in waiting_in(dry_run)
        if it.metadata.uid not in change.displaced and not await waits_for_another(api, "", it)
    ]
    pods = [*waiting, *(dry_run.pods[uid] for uid in change.displaced)]
    told = await settle(dry_run, change, pods)
    untried = [f"{len(pods) - len(told):,} less urgent pods were not tried."] * (
        len(pods) > len(told)
    )
    return Answer(told, [*change.assumptions, *untried])


async def _read_changed(api: Api, change: Change, is_subject: Callable[[Pod], bool]) -> DryRun:
    """The other pods of the nodes that go take their new places first."""
    dry_run = await DryRun.read(api, change)
    others = [pod for uid in change.displaced if not is_subject(pod := dry_run.pods[uid])]
    await settle(dry_run, change, others)
    for pod in others:
        dry_run.pods.pop(pod.metadata.uid, None)
    return dry_run


async def explain_manifest(api: Api, manifest: Manifest, namespace: str, change: Change) -> Answer:
    return await _explain_workloads(api, manifest, namespace, change, live=False)


async def _explain_workloads(
    api: Api, manifest: Manifest, namespace: str, change: Change, *, live: bool
) -> Answer:
    def is_subject(pod: Pod) -> bool:
        owners = (
            it for it in manifest.workloads if (it.namespace or namespace) == pod.metadata.namespace
        )
        return any(belongs_to(pod, it.kind, it.name) for it in owners)

    dry_run = await _read_changed(api, change, is_subject)
    pods = list(dry_run.snapshot.pods.values())
    explainer = WorkloadExplainer(api, dry_run, manifest, namespace, live=live)
    explanations = await explainer.explain(*manifest.workloads)
    waiting = next((it for it in pods if it.unschedulable and is_subject(it)), None)
    for told in explanations:
        if live and waiting and not change and told.verdict is Verdict.DOES_NOT_FIT:
            told.advice[:0] = await autoscaler_advice(api, waiting, pods)
    skipped = [f"Skipped: {reason}." for reason in (*manifest.unreadable, *explainer.skipped)]
    if manifest.others:
        titles = listed([*map(title_of, manifest.others)], _MAX_SKIPPED_NAMED)
        skipped.append(f"Skipped, for lack of a pod template: {titles}.")
    return Answer(explanations, [*change.assumptions, *skipped])


async def explain_named(api: Api, reference: str, namespace: str, change: Change) -> Answer:
    found = await find_subject(api, reference, namespace)
    if isinstance(found, Explanation):
        return Answer([found])
    if isinstance(found, bytes):
        return Answer([await _explain_pod(api, found, change)], change.assumptions)
    return await _explain_workloads(api, Manifest([found]), namespace, change, live=True)


async def find_subject(
    api: Api, reference: str, namespace: str
) -> bytes | WorkloadObject | Explanation:
    """A pod's JSON, a workload, or why a pod is gone, for NAME, KIND/NAME or NAMESPACE/NAME."""
    prefix, _, name = reference.rpartition("/")
    if not name:
        raise UserError("the name of the pod is empty")
    own = namespace if not prefix or prefix.lower() in _POD_NAMES else prefix.lower()
    resource = _KINDS.get(prefix.lower())
    # A namespace may well be called "jobs".
    try:
        if not (resource and "." in prefix) and (body := await api.find(resources.PODS, name, own)):
            return body
    except ApiError as error:
        if not (resource and error.status == 403):
            raise
    if resource is None:
        if gone := await last_eviction(api, own, name):
            subject = f"pod {own}/{name}"
            summary = f"is gone ({gone.reason}): at {gone.time} it was {gone.message}"
            return Explanation(subject=subject, verdict=Verdict.EVICTED, summary=summary)
        raise UserError(f"namespace {own} has no pod {name}")
    workload = await _find_workload(api, resource, name, namespace)
    if workload is None:
        raise UserError(f"namespace {namespace} has no {resource.plural[:-1]} {name}")
    return workload


async def _find_workload(
    api: Api, resource: resources.Resource, name: str, namespace: str
) -> WorkloadObject | None:
    body = await api.find(resource, name, namespace)
    return None if body is None else workload_of(json.loads(body))


async def _explain_pod(api: Api, body: bytes, change: Change) -> Explanation:
    pod = decode_object(body, ExplainedPod)
    subject = f"pod {pod.metadata.key}"
    if is_stand_in(pod):
        return refused(subject, "is a stand-in: it asks an autoscaler for a node, and never runs")
    if pod.spec.node_name and pod.spec.node_name not in change.without:
        return _about_bound(pod, await read_snapshot(api))
    dry_run = await _read_changed(api, change, lambda it: it.metadata.uid == pod.metadata.uid)
    if not change:
        return await with_prospects(api, dry_run, pod, partial(explain_unbound, api, dry_run, pod))
    if elsewhere := await waits_for_another(api, subject, pod):
        return elsewhere
    if pod.spec.node_name and pod.metadata.uid not in change.displaced:
        return refused(subject, "would go with its node")
    return (await settle(dry_run, change, [dry_run.pods.get(pod.metadata.uid, pod)]))[0]


async def explain_unbound(
    api: Api, dry_run: DryRun, pod: ExplainedPod, *, for_gang: bool = False
) -> Explanation:
    """If it fits, it stays in the dry run. `for_gang` asks where all of its gang would go."""
    subject = f"pod {pod.metadata.key}"
    if elsewhere := await waits_for_another(api, subject, pod):
        return elsewhere
    try:
        new = Newcomer(subject, pod, exists=True)
    except RequestError as error:
        return refused(subject, f"can run nowhere: {error}")
    told = await (
        _try_member(dry_run, new, for_gang) if is_member(pod) else _try_single(api, dry_run, new)
    )
    if pod.spec.scheduling_gates:
        own = pod.metadata
        if why := await queue_objection(api, own, own.namespace, new.demand):
            told.advice.insert(0, f"{why}.")
    if told.verdict is Verdict.DOES_NOT_FIT:
        told.advice[:0] = await autoscaler_advice(api, pod, dry_run.snapshot.pods.values())
    return cause_first(new.holdup, told)


async def _try_member(dry_run: DryRun, new: Newcomer, for_gang: bool) -> Explanation:
    gang = await try_gang(dry_run, members := {new.pod.metadata.uid: new})
    pods = [it.pod for it in members.values()]
    new.holdup = own_holdup(new.pod) or gang_holdup(pods)
    shown = members if for_gang else [new.pod.metadata.uid]
    own = [gang.placed[uid] for uid in shown if uid in gang.placed]
    told = outcome(dry_run.snapshot, new, own, len(shown), len(shown))
    told.asks_for = asked_by(pods)
    told.evicts = [victim for each in gang.placed.values() for victim in each.victims]
    told.advice += held_back(new.pod, should_start=told.verdict is Verdict.FITS and not new.holdup)
    return gang.told(told)


async def _try_single(api: Api, dry_run: DryRun, new: Newcomer) -> Explanation:
    pod, nodes = new.pod, list(dry_run.snapshot.nodes)
    await note_holdups(dry_run, new)
    dry_run.release([pod.metadata.uid])
    placed = await dry_run.place(new, nodes)
    told = outcome(dry_run.snapshot, new, [placed] if placed else [], 1, 1)
    told.advice += held_back(pod, should_start=bool(placed and not new.holdup))
    if placed:
        return told
    await dry_run.read_limits(pod.metadata.namespace)
    told = with_reasons(told, dry_run, new, nodes)
    moves = await move_advice(dry_run, pod)
    return replace(told, advice=[*moves, *await _rollout_advice(api, dry_run, pod), *told.advice])


async def _rollout_advice(api: Api, dry_run: DryRun, pod: ExplainedPod) -> list[str]:
    name, namespace = deployment_of(pod), pod.metadata.namespace
    if not (name and is_name(name)):
        return []
    explainer = WorkloadExplainer(api, dry_run, Manifest(), namespace, live=True)
    try:
        if workload := await _find_workload(api, resources.DEPLOYMENTS, name, namespace):
            await explainer.explain(workload)
    except ApiError as error:
        if error.status != 403:
            raise
    return explainer.ways_out


def as_bound(pod: ExplainedPod) -> Explanation:
    """What the pod itself tells."""
    node, status = pod.spec.node_name, pod.status
    notes = [f"The kubelet says: {status.message}"] if status.message else []
    notes += [
        f"Container {each.name} is waiting: {waiting.reason} {waiting.message}".strip()
        for each in (*status.init_container_statuses, *status.container_statuses)
        if (waiting := each.state.waiting)
    ]
    summary = f"is bound to {node} ({status.phase or 'Pending'})"
    subject = f"pod {pod.metadata.key}"
    return Explanation(subject=subject, verdict=Verdict.BOUND, summary=summary, advice=notes)


def _about_bound(pod: ExplainedPod, snapshot: Snapshot) -> Explanation:
    told, node = as_bound(pod), pod.spec.node_name
    notes = told.advice
    if pod.metadata.uid in snapshot.view.overdue(snapshot.now):
        notes.append(f"It {Protection.OVERDUE.value}, so no plan counts on its room.")
    footprint = snapshot.view.footprints_on(node).get(pod.metadata.uid)
    if footprint and footprint.fault:
        cause = footprint.fault.removeprefix(f"pod {pod.metadata.key}: ")
        notes.append(f"Delete it, because it keeps new GPU pods off its node: {cause}")
    return replace(told, placements=spots_of(snapshot, node, pod.metadata.uid))
