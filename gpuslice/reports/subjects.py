"""What `explain` is asked about: a pod in the cluster, or the workloads of a file."""

from collections.abc import Iterator

import jsonpatch
import msgspec
from msgspec.structs import replace

from gpuslice.domain.attachment import common_handler
from gpuslice.domain.errors import UserError
from gpuslice.domain.names import SCHEDULER_NAME
from gpuslice.domain.request import RequestError
from gpuslice.kube.api import Api
from gpuslice.kube.full_pod import FullPod
from gpuslice.kube.pod_status import FullStatus
from gpuslice.kube.resources import PODS
from gpuslice.reports.explanation import Explainer, Explanation, Verdict, spots_of
from gpuslice.reports.manifests import PodTemplate
from gpuslice.reports.snapshot import Snapshot, read_snapshot
from gpuslice.runtime.http import BadRequestError, decode_json
from gpuslice_extender.webhook.admission import Admission
from gpuslice_extender.webhook.mutation import NewPod


class _LivePod(FullPod):
    status: FullStatus = msgspec.field(default_factory=FullStatus)


async def explain_pod(api: Api, namespace: str, name: str) -> Explanation:
    body = await api.find(PODS, name, namespace)
    if body is None:
        raise UserError(f"namespace {namespace} has no pod {name}")
    pod = msgspec.json.decode(body, type=_LivePod)
    subject, snapshot = f"pod {pod.metadata.key}", await read_snapshot(api)
    if pod.spec.node_name:
        return _about_bound(subject, pod, snapshot)
    try:
        told = Explainer(snapshot).explain(subject, pod)
    except RequestError as error:
        return _refused(subject, f"can run nowhere: {error}")
    return replace(told, advice=[*_held_back(pod, told), *told.advice])


def _about_bound(subject: str, pod: _LivePod, snapshot: Snapshot) -> Explanation:
    node, status = pod.spec.node_name, pod.status
    notes = [f"The kubelet says: {status.message}"] if status.message else []
    notes += [
        f"Container {each.name} is waiting: {waiting.reason} {waiting.message}".strip()
        for each in (*status.init_container_statuses, *status.container_statuses)
        if (waiting := each.state.waiting)
    ]
    footprint = snapshot.ledger.footprints_on(node).get(pod.metadata.uid)
    if footprint and footprint.fault:
        cause = footprint.fault.removeprefix(f"pod {pod.metadata.key}: ")
        notes.append(f"Delete it, because it keeps new GPU pods off its node: {cause}")
    return Explanation(
        subject=subject,
        verdict=Verdict.BOUND,
        summary=f"is bound to {node} ({status.phase or 'Pending'})",
        placements=spots_of(snapshot, node, pod.metadata.uid),
        advice=notes,
    )


def _held_back(pod: _LivePod, told: Explanation) -> Iterator[str]:
    """Reasons for a pod to wait that no node shows."""
    scheduled = next((c for c in pod.status.conditions if c.type == "PodScheduled"), None)
    scheduler = pod.spec.scheduler_name
    if gates := [gate.name for gate in pod.spec.scheduling_gates or ()]:
        yield f"It waits until these scheduling gates are removed: {', '.join(gates)}"
    elif told.asks_for and scheduler != SCHEDULER_NAME:
        yield f"It names the scheduler {scheduler}, which can place it only with our extender."
    elif scheduled is None:
        yield f"The scheduler {scheduler} has not tried it yet. If that lasts, run gpuslice doctor."
    elif scheduled.reason == "SchedulerError":
        yield f"The scheduler's last try failed: {scheduled.message}"
    elif told.verdict is Verdict.FITS:
        yield (
            "It should be bound within 15 s. If not, the cause is one that explain does not check "
            "(volumes, ports, pod affinity, spread, or room kept for a more urgent pod). "
            f"The scheduler last said: {scheduled.message}"
        )


async def explain_workloads(
    api: Api, workloads: list[PodTemplate], namespace: str
) -> list[Explanation]:
    snapshot = await read_snapshot(api)
    explainer, explanations = Explainer(snapshot), []
    # Only whether a pod has a RuntimeClass matters here, so the handler's name serves.
    handler = common_handler(snapshot.attachments.values())
    admission = Admission(api, SCHEDULER_NAME, runtime_class=lambda: handler)
    for workload in workloads:
        try:
            pod = await _admitted(admission, workload, workload.namespace or namespace)
            explanations.append(explainer.explain(workload.title, pod, workload.replicas))
        except RequestError as error:
            explanations.append(_refused(workload.title, f"would be refused: {error}"))
    return explanations


async def _admitted(admission: Admission, workload: PodTemplate, namespace: str) -> FullPod:
    """The pod as the webhook's own code leaves it."""
    try:
        pod = decode_json(msgspec.json.encode(workload.pod), NewPod)
        patch = (await admission.mutation(pod, namespace)).patch
        return msgspec.convert(jsonpatch.apply_patch(workload.pod, patch), FullPod)
    except (BadRequestError, msgspec.MsgspecError, UnicodeError) as error:
        cause = str(error).removeprefix("bad request body: ")
        raise UserError(f"{workload.title} is malformed: {cause}") from None


def _refused(subject: str, summary: str) -> Explanation:
    return Explanation(subject=subject, verdict=Verdict.REFUSED, summary=summary)
