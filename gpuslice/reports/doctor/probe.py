"""`doctor --probe`: a small GPU pod on each node, by the same road as any other."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec

from gpuslice.domain import names
from gpuslice.domain.allocation import RecordError
from gpuslice.domain.errors import UserError
from gpuslice.domain.inventory import Gpu, Inventory, Share
from gpuslice.domain.node_state import NodeState
from gpuslice.domain.quantity import GI, MI
from gpuslice.kube.api import Api, ApiError, Json, KubeError
from gpuslice.kube.objects import Pod
from gpuslice.kube.pod_status import FullStatus, StateDetails
from gpuslice.kube.pods import RESTRICTED, allocation_of
from gpuslice.kube.resources import DAEMON_SETS, PODS
from gpuslice.reports.doctor.cluster_checks import OTHER_NAMESPACE
from gpuslice.reports.doctor.findings import Check, Finding, fault, warning
from gpuslice.reports.doctor.probe_verdict import Seen, judge
from gpuslice.reports.snapshot import Snapshot

# A CUDA context alone can take half of it.
GRANT_BYTES = GI
PATIENCE_SECONDS = 60
_POLL_SECONDS = 0.5
_AT_ONCE = 32
_RESULT = "/dev/termination-log"
_MEETING = "/meeting"


@dataclass(frozen=True)
class ProbeOptions:
    # With none, every node that has an agent.
    nodes: Sequence[str] = ()
    image: str | None = None


@dataclass(frozen=True)
class _Template:
    namespace: str
    image: str
    spec: Json


class _ProbePod(Pod):
    status: FullStatus = msgspec.field(default_factory=FullStatus)

    def state(self, container: str) -> StateDetails:
        own = (it.state for it in self.status.container_statuses if it.name == container)
        return next((it.terminated or it.waiting for it in own), None) or StateDetails()


async def run_probes(
    api: Api, snapshot: Snapshot, namespace: str | None, options: ProbeOptions
) -> list[Check]:
    nodes, image = options.nodes, options.image
    inventories = {
        name: inventory
        for name in sorted(snapshot.devices.keys() & snapshot.nodes.keys())
        if (inventory := snapshot.state(name).inventory) and inventory.served_by_agent
    }
    if unknown := [name for name in nodes if name not in inventories]:
        raise UserError(f"--node: no agent publishes a node named {unknown[0][:253]!r}")
    if not inventories:
        return []
    template, turns = await _template(api, namespace, image), asyncio.Semaphore(_AT_ONCE)

    async def check(node: str) -> Check:
        card = _card_to_probe(snapshot.state(node), inventories[node])
        subject = f"A pod on {node} saw exactly its card"
        if isinstance(card, Finding):
            return Check(name="probe", subject=f"{subject}.", findings=[card])
        async with turns:
            findings = await _probe_node(api, template, node, card, inventories[node])
        held = ". It was refused memory past its slice, while its neighbour ran on"
        subject += f"{held}." if card.memory_bytes else "."
        return Check(name="probe", subject=subject, findings=findings)

    return await asyncio.gather(*map(check, dict.fromkeys(nodes) or inventories))


async def _template(api: Api, namespace: str | None, image: str | None) -> _Template:
    """Like the agent's pods, whose image each node has already pulled."""
    query = {"fieldSelector": "metadata.name=gpuslice-agent"}
    agents = msgspec.json.decode(await api.list_page(DAEMON_SETS, query=query))["items"]
    if not agents:
        if image is None:
            raise UserError("there is no gpuslice-agent DaemonSet; pass --probe-image")
        return _Template(namespace or api.namespace, image, {})
    spec = agents[0]["spec"]["template"]["spec"]
    return _Template(
        namespace or agents[0]["metadata"]["namespace"],
        image or spec["containers"][0]["image"],
        {key: spec[key] for key in ("imagePullSecrets", "tolerations") if key in spec},
    )


def _manifest(template: _Template, node: str, card: Gpu) -> Json:
    program = Path(__file__).with_name("probe_program.py").read_text()
    request = {names.GPU_MEMORY: str(GRANT_BYTES)} if card.memory_bytes else {names.GPU: "100"}
    this_node = {"key": "metadata.name", "operator": "In", "values": [node]}
    required = {"nodeSelectorTerms": [{"matchFields": [this_node]}]}
    container = {
        "image": template.image,
        "imagePullPolicy": "IfNotPresent",
        "volumeMounts": [{"name": "meeting", "mountPath": _MEETING}],
        # As CUDA images have it, for GKE.
        "env": [{"name": "LD_LIBRARY_PATH", "value": "/usr/local/nvidia/lib64"}],
        "resources": {
            "requests": {"cpu": "10m", "memory": str(64 * MI)},
            "limits": {"cpu": "1", "memory": str(GI), **request},
        },
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": RESTRICTED | {"runAsUser": 65532},
    }
    arguments = str(GRANT_BYTES), _RESULT, _MEETING
    return {
        "metadata": {
            "generateName": "gpuslice-probe-",
            "annotations": {names.INCLUDE_UUIDS: card.uuid},
        },
        "spec": {
            **template.spec,
            "affinity": {
                "nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}
            },
            "automountServiceAccountToken": False,
            "restartPolicy": "Never",
            # In case we are killed before we delete it.
            "activeDeadlineSeconds": 2 * PATIENCE_SECONDS,
            "terminationGracePeriodSeconds": 1,
            "volumes": [{"name": "meeting", "emptyDir": {}}],
            "containers": [
                container | {"name": role, "command": ["python3", "-c", program, role, *arguments]}
                for role in _roles(card)
            ],
        },
    }


def _roles(card: Gpu) -> tuple[str, ...]:
    # A card of unknown size is sold only whole.
    return ("greedy", "neighbour") if card.memory_bytes else ("alone",)


def _card_to_probe(node: NodeState, inventory: Inventory) -> Gpu | Finding:
    if inventory.driver_version == "simulated":
        return warning(f"Not probed: the cards of {node.name} are simulated.", "Probe a real node.")
    for card, gpu in enumerate(node.gpus):
        slices = len(_roles(gpu))
        needed = Share(0, slices * GRANT_BYTES if gpu.memory_bytes else 0, slices)
        # Without room, the pod could evict a less urgent one.
        if gpu.in_service and needed.within(node.free(card)):
            return gpu
    problem = f"Not probed: no card of {node.name} has 2Gi free."
    return warning(problem, f"See gpuslice status {node.name}")


async def _probe_node(
    api: Api, template: _Template, node: str, card: Gpu, inventory: Inventory
) -> list[Finding]:
    manifest = _manifest(template, node, card)
    try:
        created = await api.create(PODS, manifest, template.namespace)
    except ApiError as error:
        return [fault(f"The probe pod for {node} was refused: {error.message}", OTHER_NAMESPACE)]
    pod = msgspec.json.decode(created, type=_ProbePod)
    name, deadline = pod.metadata.name, time.monotonic() + PATIENCE_SECONDS
    try:
        while not pod.finished and time.monotonic() < deadline:
            await asyncio.sleep(_POLL_SECONDS)
            pod = msgspec.json.decode(await api.get(PODS, name, template.namespace), type=_ProbePod)
    except ApiError as error:
        return [fault(f"The probe pod for {node} cannot be read: {error.message}", "Probe again.")]
    finally:
        with suppress(KubeError):
            await api.delete(PODS, name, template.namespace)
    return _findings(pod, node, card, inventory)


def _findings(pod: _ProbePod, node: str, card: Gpu, inventory: Inventory) -> list[Finding]:
    if waits := pod.unschedulable:
        problem = f"Not probed: the pod found no room on {node}: {waits.message}"
        return [warning(problem, "Probe again once one of its cards has 2Gi free.")]
    results = []
    for state in map(pod.state, _roles(card)):
        try:
            results.append(msgspec.json.decode(state.message, type=Seen))
            (granted,) = allocation_of(pod).grants[0].slices
        except (msgspec.DecodeError, RecordError, RecursionError):
            reason = f"exit code {state.exit_code}" if state.exit_code else state.reason
            cause = pod.status.message or ": ".join(filter(None, (reason, state.message[-300:])))
            said = f"The probe pod for {node} gave no result: {cause or 'no scheduler placed it'}"
            return [fault(said, "Correct that and any fault above, then probe again.")]
    return list(judge(node, granted, inventory, *results))
