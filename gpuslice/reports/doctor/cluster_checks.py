"""`doctor`'s checks of the CRD, the webhook and the scheduler."""

from collections.abc import Awaitable, Iterator, Mapping
from datetime import UTC, datetime, timedelta

import msgspec

from gpuslice.domain import names
from gpuslice.domain.attachment import common_handler
from gpuslice.kube.api import Api, ApiError
from gpuslice.kube.informer import list_all
from gpuslice.kube.lease import Lease
from gpuslice.kube.objects import Pod
from gpuslice.kube.pods import RESTRICTED, resources_of
from gpuslice.kube.resources import DEVICES, LEASES, MUTATING_WEBHOOKS, PODS, RUNTIME_CLASSES
from gpuslice.kube.runtime_classes import RuntimeClass, class_for
from gpuslice.reports.base import listed
from gpuslice.reports.doctor import node_checks
from gpuslice.reports.doctor.findings import Finding, fault, warning
from gpuslice.reports.snapshot import Snapshot
from gpuslice.runtime.certificates import unexpired
from gpuslice_extender.webhook.own_certificate import Configuration
from gpuslice_extender.webhook.peers import KAI, KAI_SCHEDULERS, Peers

# Longer than a failover takes.
PATIENCE = timedelta(seconds=45)
_WEBHOOK_LOG = "Check that the gpuslice-webhook pods are ready, and read their logs."
_SCHEDULER_LOG = "Check that the gpuslice-scheduler pods are ready, and read both containers' logs."
OTHER_NAMESPACE = "Pass -n with a namespace in which you may create pods."


async def try_pod(api: Api, namespace: str, limits: Mapping[str, str]) -> bytes:
    """A pod as it would be stored."""
    container = {
        "name": "probe",
        "image": "none",
        "resources": {"limits": {**limits, "cpu": "10m", "memory": "16Mi"}},
        "securityContext": RESTRICTED,
    }
    pod = {"metadata": {"generateName": "gpuslice-doctor-"}, "spec": {"containers": [container]}}
    path = PODS.path(namespace=namespace)
    return await api.request("POST", path, pod, query={"dryRun": "All"}, timeout=30)


async def if_permitted(check: Awaitable[list[Finding]]) -> list[Finding]:
    try:
        return await check
    except ApiError as error:
        if error.status != 403:
            raise
        return [
            fault(f"This check could not run: {error.message}", "Run doctor with that permission.")
        ]


def check_listed(snapshot: Snapshot, plural: str) -> Iterator[Finding]:
    if plural in snapshot.forbidden:
        yield warning(f"You may not list {plural}.", "Run doctor with that permission.")


async def check_crd(api: Api) -> list[Finding]:
    try:
        await api.list_page(DEVICES, query={"limit": "1"})
    except ApiError as error:
        if error.status != 404:
            raise
        fix = "Install the chart, or: kubectl apply -f manifests/files/devices.yaml"
        return [fault("The Device CRD is not installed.", fix)]
    return []


async def check_certificate(api: Api) -> list[Finding]:
    body = await api.find(MUTATING_WEBHOOKS, "gpuslice")
    if body is None:
        return [
            fault("The MutatingWebhookConfiguration gpuslice is missing.", "Install the chart.")
        ]
    return [
        fault(f"The CA bundle of {webhook.name} has no valid certificate.", _WEBHOOK_LOG)
        for webhook in msgspec.json.decode(body, type=Configuration).webhooks
        if not unexpired(webhook.client_config.ca_bundle)
    ]


async def check_webhook(api: Api, namespace: str) -> list[Finding]:
    try:
        body = await try_pod(api, namespace, {names.GPU: "1"})
    except ApiError as error:
        if 'gpuslice.io" denied the request' in error.message:
            return []  # It answered, and this namespace's quota is not our subject.
        if "failed calling webhook" in error.message:
            return [fault(f"No GPU pod can be created: {error.message}", _WEBHOOK_LOG)]
        return [fault(f"This check could not run: {error.message}", OTHER_NAMESPACE)]
    containers = msgspec.json.decode(body, type=Pod).spec.containers or ()
    if any(names.GPU_SHARED in resources_of(container) for container in containers):
        return []
    fix = "Install or upgrade the chart. If it exempts this namespace, pass -n with another."
    return [fault(f"GPU pods in namespace {namespace} do not reach the webhook.", fix)]


async def check_hand_over(api: Api, snapshot: Snapshot) -> list[Finding]:
    findings = list(node_checks.check_hand_over(snapshot))
    if handler := common_handler(snapshot.attachments.values()):
        findings += await if_permitted(_runtime_class(api, handler))
    return findings


async def _runtime_class(api: Api, handler: str) -> list[Finding]:
    if class_for(handler, await list_all(api, RUNTIME_CLASSES, RuntimeClass)):
        return []
    problem = f"Some nodes need the runtime handler {handler}, but no RuntimeClass has it."
    return [fault(problem, f"Create a RuntimeClass with handler: {handler}")]


async def check_scheduler(api: Api, snapshot: Snapshot) -> list[Finding]:
    now = datetime.now(UTC)
    leases = await list_all(api, LEASES, Lease, field_selector="metadata.name=gpuslice-scheduler")
    findings = [
        fault(f"No scheduler has renewed the Lease {lease.metadata.key}.", _SCHEDULER_LOG)
        for lease in leases
        if older_than_patience(lease.spec.renew_time, now)
    ]
    return [*findings, *_neglected_pods(snapshot, now), *await _stranded_pods(api, snapshot)]


async def _stranded_pods(api: Api, snapshot: Snapshot) -> list[Finding]:
    waiting = [
        pod.metadata.key
        for pod in snapshot.pods.values()
        if not pod.spec.node_name and pod.spec.scheduler_name in KAI_SCHEDULERS
    ]
    if not waiting or await Peers(api).sign_of(KAI):
        return []
    return [
        warning(
            f"Neither KAI nor Run:ai is installed, so nothing will place {listed(waiting, 3)}.",
            "Create those pods again, and gpuslice takes them over.",
        )
    ]


def _neglected_pods(snapshot: Snapshot, now: datetime) -> Iterator[Finding]:
    untried, errors = [], {}
    for pod in snapshot.pods.values():
        if pod.spec.node_name or pod.spec.scheduler_name != names.SCHEDULER_NAME:
            continue
        scheduled = next((c for c in pod.status.conditions if c.type == "PodScheduled"), None)
        if scheduled and scheduled.reason == "SchedulerError":
            errors[pod.metadata.key] = scheduled.message
        elif not scheduled and older_than_patience(pod.metadata.creation_timestamp, now):
            untried.append(pod.metadata.key)
    if untried:
        yield fault(f"No scheduler has tried to place {listed(untried, 3)}.", _SCHEDULER_LOG)
    if errors:
        latest = next(reversed(errors.values()))
        yield fault(f"Scheduling {listed(list(errors), 3)} failed: {latest}", _SCHEDULER_LOG)


def older_than_patience(timestamp: str | None, now: datetime) -> bool:
    return timestamp is None or now - datetime.fromisoformat(timestamp) > PATIENCE
