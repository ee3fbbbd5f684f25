"""`doctor`'s check that containers which ask for no GPU are kept from the cards."""

from collections.abc import Iterable, Iterator, Mapping

import msgspec

from gpuslice.domain import names
from gpuslice.domain.attachment import Attachment
from gpuslice.kube.api import Api, ApiError
from gpuslice.kube.informer import list_all
from gpuslice.kube.objects import KubeObject
from gpuslice.kube.pods import UNFINISHED
from gpuslice.kube.resources import NAMESPACES, PODS
from gpuslice.reports.base import listed
from gpuslice.reports.doctor.cluster_checks import OTHER_NAMESPACE, try_pod
from gpuslice.reports.doctor.findings import Finding, fault, warning
from gpuslice.reports.snapshot import Snapshot
from gpuslice_extender.webhook import hiding
from gpuslice_extender.webhook.installed import installed_rules
from gpuslice_extender.webhook.new_pod import NewPod
from gpuslice_extender.webhook.peers import KAI, KAI_SCHEDULERS, Peers


async def check_hiding(api: Api, snapshot: Snapshot, namespace: str) -> list[Finding]:
    """Without NVIDIA's runtime on any node, no container can reach a card unasked."""
    nodes = {name: it for name, it in snapshot.attachments.items() if _has_nvidia_runtime(it)}
    if not nodes:
        return []
    labels = {
        it.metadata.name: it.metadata.labels for it in await list_all(api, NAMESPACES, KubeObject)
    }
    exempt = {name for name in labels if hiding.is_exempt(name, labels[name])}
    left = (await installed_rules(api)).leave_schedulers
    left |= frozenset(KAI_SCHEDULERS if await Peers(api).sign_of(KAI) else ())
    pods = [
        pod
        for pod in await list_all(api, PODS, NewPod, field_selector=UNFINISHED)
        if pod.metadata.namespace not in exempt and pod.spec.scheduler_name not in left
    ]
    findings = [] if namespace in exempt else await _try_a_pod(api, namespace)
    return [*findings, *unhidden(pods, nodes)]


def unhidden(pods: Iterable[NewPod], nodes: Mapping[str, Attachment]) -> Iterator[Finding]:
    exposed = [
        pod.metadata.key
        for pod in pods
        if (node := nodes.get(pod.spec.node_name)) and _may_see_cards(pod, node)
    ]
    if exposed:
        yield warning(
            f"Cards are not hidden from {listed(sorted(exposed), 5)}. A container there gets them "
            f"all with no request if it sets {names.VISIBLE_DEVICES_ENV}, as CUDA images do.",
            "Create those pods again. They are older than the webhook, or came while it was down.",
        )


async def _try_a_pod(api: Api, namespace: str) -> list[Finding]:
    try:
        body = await try_pod(api, namespace, {})
    except ApiError as error:
        return [warning(f"This check could not run: {error.message}", OTHER_NAMESPACE)]
    if not _has_exposed_container(msgspec.json.decode(body, type=NewPod)):
        return []
    problem = f"Cards are not hidden from new pods in namespace {namespace} that ask for no GPU."
    return [
        fault(problem, "Upgrade the chart, and check that the gpuslice-webhook pods are ready.")
    ]


def _has_nvidia_runtime(node: Attachment) -> bool:
    return node.obeys_any_pod or any("nvidia" in handler for handler in node.handlers)


def _may_see_cards(pod: NewPod, node: Attachment) -> bool:
    # The agent hands cards over by mounts where the runtime ignores the variable.
    by_class = "nvidia" in (pod.spec.runtime_class_name or "") and node.method != "volume-mounts"
    return (node.obeys_any_pod or by_class) and _has_exposed_container(pod)


def _has_exposed_container(pod: NewPod) -> bool:
    """Any claim may be for a card."""
    claims = {claim.name for claim in pod.spec.resource_claims or ()}
    cardless = hiding.cardless(pod, (*pod.containers(), *pod.debug_containers()), claims)
    return not all(hiding.is_hidden(container) for _, container in cardless)
