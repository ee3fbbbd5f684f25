"""`doctor`'s checks of nodes, Devices and allocations. Each reads only a snapshot."""

from collections import defaultdict
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta

from gpuslice.domain import names
from gpuslice.domain.attachment import NOT_ATTACHABLE, common_handler
from gpuslice.domain.footprint import held_by_card
from gpuslice.domain.inventory import Inventory, Mode, Share
from gpuslice.domain.quantity import readable_bytes
from gpuslice.domain.sharing.labels import REPLICAS_LABEL, discovery_labels
from gpuslice.kube.cordons import cordons_in
from gpuslice.kube.dra import LEFT_TO_DRIVER
from gpuslice.kube.nodes import allocatable
from gpuslice.kube.objects import Node, Pod
from gpuslice.kube.pods import containers_of, resources_of
from gpuslice.reports.base import listed, naturally
from gpuslice.reports.doctor.findings import Finding, fault, warning
from gpuslice.reports.snapshot import Snapshot
from gpuslice.reports.status.cards import describe_excess
from gpuslice.reports.status.closures import why_down
from gpuslice_reconciler.framework import Hardware, NodeView
from gpuslice_reconciler.gpu_plugin import GpuPlugin
from gpuslice_reconciler.settings import SyncSettings

# cluster-autoscaler gives a node as long.
_STARTUP_TIME = timedelta(minutes=15)
_AGENT_LOG = "Check that a gpuslice-agent pod runs on that node, and read its log."
# The chart keeps the agent off a node while either says that the driver must be let go.
_CLIENT_LABEL = "nvidia.com/gpu.deploy.client"
_VALIDATOR_LABEL = "nvidia.com/gpu.deploy.operator-validator"
_HAMI_CORDON = "hami.io/device-cordon"
_PARTITION_POLICY = "node.koordinator.sh/gpu-partition-policy"
_RECONCILER_LOG = "Check that the gpuslice-reconciler pods run, and read their logs."


def _gpu_nodes(snapshot: Snapshot) -> Iterator[tuple[str, Node, Inventory]]:
    for name in sorted(snapshot.devices.keys() & snapshot.nodes.keys(), key=naturally):
        if inventory := snapshot.state(name).inventory:
            yield name, snapshot.nodes[name], inventory


def has_startup_taint(node: Node) -> bool:
    return any(taint.key == names.STARTUP_TAINT for taint in node.spec.taints)


def is_starting(node: Node) -> bool:
    created = node.metadata.creation_timestamp
    is_new = bool(created and datetime.now(UTC) - datetime.fromisoformat(created) < _STARTUP_TIME)
    return is_new and has_startup_taint(node)


def check_agents(snapshot: Snapshot, *, may_be_empty: bool = False) -> Iterator[Finding]:
    """`may_be_empty` says that an autoscaler adds GPU nodes when pods need them."""
    if not (snapshot.devices or may_be_empty):
        yield fault(
            "No node reports a GPU: there are no Device objects.",
            f"Label each GPU node {names.AGENT_NODE_LABEL}=true, then read its agent's log.",
        )
    for name, node in sorted(snapshot.nodes.items()):
        is_labelled = node.metadata.labels.get(names.AGENT_NODE_LABEL) == "true"
        if (is_labelled or name in snapshot.devices) and (label := _pausing_label(node)):
            yield warning(
                f"The agent stays off {name} while it has the label {label}.",
                "If the driver is being upgraded, drain the node, because the GPU Operator does "
                "not evict pods that hold slices. Otherwise remove the label.",
            )
        elif is_labelled and name not in snapshot.devices and not is_starting(node):
            yield fault(f"{name} is labelled for the agent, but has no Device.", _AGENT_LOG)
    for name in sorted(snapshot.devices):
        delete = f"kubectl delete devices.scheduling.koordinator.sh {name}"
        if name not in snapshot.nodes:
            yield warning(f"The Device {name} has no Node.", delete)
        elif cause := snapshot.state(name).device_fault:
            yield fault(f"The Device {name} cannot be read: {cause}", delete)
    for name, node, inventory in _gpu_nodes(snapshot):
        serves = inventory.served_by_agent and any(gpu.in_service for gpu in inventory.gpus)
        excused = _pausing_label(node) or is_starting(node)
        if (down := why_down(node)) and not is_starting(node):
            yield fault(
                f"{name} {down}, so its cards take no new pods.", f"kubectl describe node {name}"
            )
        elif serves and not allocatable(node, names.GPU_SHARED) and not excused:
            yield fault(f"The agent is not registered with the kubelet of {name}.", _AGENT_LOG)


def _pausing_label(node: Node) -> str | None:
    labels = node.metadata.labels
    if labels.get(_CLIENT_LABEL, "true") != "true":
        return f"{_CLIENT_LABEL}={labels[_CLIENT_LABEL]}"
    paused = labels.get(_VALIDATOR_LABEL) == "paused-for-driver-upgrade"
    return f"{_VALIDATOR_LABEL}={labels[_VALIDATOR_LABEL]}" if paused else None


def check_hand_over(snapshot: Snapshot) -> Iterator[Finding]:
    for name, _, inventory in _gpu_nodes(snapshot):
        if problem := inventory.attachment.problem:
            yield _reported(f"{name} sells no card: ", problem)
            continue
        for gpu in inventory.gpus:
            if gpu.note.startswith(NOT_ATTACHABLE):
                yield _reported(f"gpu-{gpu.minor} of {name} ", gpu.note)
    yield from _runtime_findings(snapshot)


def _runtime_findings(snapshot: Snapshot) -> Iterator[Finding]:
    nodes = snapshot.attachments
    for pod in snapshot.pods.values():
        needs_class = pod.spec.node_name in nodes and nodes[pod.spec.node_name].needed_handler
        if needs_class and not pod.spec.runtime_class_name and _asks_for_nvidias(pod):
            yield fault(
                f"Pod {pod.metadata.key} has no card, as "
                f"{pod.spec.node_name} needs a RuntimeClass.",
                "Set its runtimeClassName to gpuslice-nvidia, and create it again.",
            )
    common = common_handler(nodes.values())
    if unserved := [name for name, it in nodes.items() if it.needed_handler not in ("", common)]:
        yield warning(
            f"GPU pods need a RuntimeClass on {listed(unserved, 3)}. The webhook does not set it, "
            "as other GPU nodes lack its handler.",
            "Turn CDI on in containerd there, or set runtimeClassName on the pods meant for them.",
        )
    if exposed := [name for name, it in nodes.items() if it.obeys_any_pod]:
        yield warning(
            f"On {listed(exposed, 3)}, a pod with no request gets every card if its image sets "
            f"{names.VISIBLE_DEVICES_ENV} and it is created while the webhook is down.",
            "In the toolkit's config.toml, set accept-nvidia-visible-devices-envvar-when-"
            "unprivileged = false and accept-nvidia-visible-devices-as-volume-mounts = true.",
        )


def _asks_for_nvidias(pod: Pod) -> bool:
    asked = (name for container, _ in containers_of(pod) for name in resources_of(container))
    return any(name.startswith("nvidia.com/") for name in asked)


def _reported(subject: str, sentence: str) -> Finding:
    """An agent puts the fix after a semicolon."""
    problem, _, fix = sentence.rpartition("; ")
    return fault(subject + (problem or fix), fix if problem else _AGENT_LOG)


def check_cards(snapshot: Snapshot) -> Iterator[Finding]:
    for name, node, inventory in _gpu_nodes(snapshot):
        orders = cordons_in(node.metadata.annotations)
        by_hami = node.metadata.annotations.get(_HAMI_CORDON, "").replace(",", " ").split()
        if (node.metadata.labels | snapshot.devices[name].metadata.labels).get(
            _PARTITION_POLICY
        ) == "Honor":
            yield warning(
                f"{_PARTITION_POLICY} has no effect on {name}: any free cards may go together.",
                f"Require a topology scope with {names.ALLOCATE_HINT} on the pods.",
            )
        for gpu in inventory.gpus:
            card, undo = f"gpu-{gpu.minor} of {name}", f"gpuslice uncordon {name} {gpu.uuid}"
            if gpu.uuid in orders and orders[gpu.uuid].cordoned:
                yield warning(f"{card} is cordoned.", undo)
            elif not gpu.healthy and not gpu.note.startswith((NOT_ATTACHABLE, LEFT_TO_DRIVER)):
                yield fault(
                    f"{card} is unhealthy: {gpu.note}" if gpu.note else f"{card} is unhealthy.",
                    f"Reset or replace it. If it stays unhealthy, run: {undo} --clear-faults",
                )
            elif gpu.uuid in by_hami:
                yield warning(
                    f"{card} is on sale, as {_HAMI_CORDON} has no effect here.",
                    f"gpuslice cordon {name} {gpu.uuid}",
                )


def check_rivals(snapshot: Snapshot) -> Iterator[Finding]:
    for name, node, inventory in _gpu_nodes(snapshot):
        all_slices = all(gpu.mode is Mode.SLICES for gpu in inventory.gpus)
        if inventory.served_by_agent and all_slices and allocatable(node, names.NVIDIA_GPU):
            yield fault(
                f"Another device plugin offers {names.NVIDIA_GPU} on {name}.",
                "Keep it off that node. With NVIDIA's GPU Operator, label the node "
                "nvidia.com/gpu.deploy.device-plugin=false.",
            )


def _held(snapshot: Snapshot, name: str, inventory: Inventory) -> dict[str, Share]:
    return held_by_card(snapshot.view.footprints_on(name).values(), inventory)


def check_totals(snapshot: Snapshot) -> Iterator[Finding]:
    usual_lag = SyncSettings().resource_diff_threshold
    for name, node, inventory in _gpu_nodes(snapshot):
        hardware = Hardware(inventory=inventory, held=_held(snapshot, name, inventory))
        for resource, amount in GpuPlugin().calculate(NodeView(), hardware).resources.items():
            wanted, shown = amount or 0, allocatable(node, resource)
            may_lag = resource == names.GPU_MEMORY
            if abs(wanted - shown) > may_lag * usual_lag * shown:
                spell = readable_bytes if may_lag else str
                yield fault(
                    f"{name} advertises {spell(shown)} of {resource}, "
                    f"but its Device has {spell(wanted)}.",
                    _RECONCILER_LOG,
                )
                break
    for name in sorted(snapshot.nodes.keys() - snapshot.devices.keys()):
        if allocatable(snapshot.nodes[name], names.GPU_MEMORY_RATIO):
            yield fault(f"{name} advertises GPU slices, but has no Device.", _RECONCILER_LOG)


def check_allocations(snapshot: Snapshot) -> Iterator[Finding]:
    for name, _, inventory in _gpu_nodes(snapshot):
        for footprint in snapshot.view.footprints_on(name).values():
            if footprint.fault:
                yield fault(f"{name} takes no new GPU pods: {footprint.fault}", "Delete that pod.")
        gpus = {gpu.uuid: gpu for gpu in inventory.gpus}
        for uuid, held in _held(snapshot, name, inventory).items():
            if uuid not in gpus:
                yield fault(
                    f"Pods on {name} hold {uuid}, which the node no longer has.",
                    f"Delete the pods whose {names.ALLOCATION} annotation names it.",
                )
            elif gpus[uuid].healthy and not held.within(gpus[uuid].capacity):
                yield fault(
                    f"gpu-{gpus[uuid].minor} of {name} is oversold: its pods hold "
                    f"{readable_bytes(held.memory_bytes)} and {held.core}% of the compute.",
                    f"Delete one of them. To list them, run: gpuslice status {name}",
                )


def check_grants(snapshot: Snapshot) -> Iterator[Finding]:
    for name, _, inventory in _gpu_nodes(snapshot):
        for gpu in inventory.gpus:
            for excess in (it for it in gpu.over_grant if it.is_a_fault):
                yield warning(
                    f"On gpu-{gpu.minor} of {name}, {describe_excess(excess)}.",
                    f"Raise its {names.GPU_MEMORY}, or have it use less. It is evicted if it "
                    "stays in memory that a neighbour was granted.",
                )


def check_audits(snapshot: Snapshot) -> Iterator[Finding]:
    """Only a node's agent can read its kubelet's records and its cards' processes."""
    for name, _, inventory in _gpu_nodes(snapshot):
        for finding in inventory.findings:
            yield _reported(f"On {name}: ", finding)
    yield from _config_findings(snapshot)


def _config_findings(snapshot: Snapshot) -> Iterator[Finding]:
    """Many nodes have the same config, so each warning is given once."""
    nodes = defaultdict[str, list[str]](list)
    for name, node, inventory in _gpu_nodes(snapshot):
        for sentence in inventory.warnings:
            nodes[sentence].append(name)
        true = discovery_labels(inventory).get(REPLICAS_LABEL) if inventory.offers else None
        if true and (shown := node.metadata.labels.get(REPLICAS_LABEL, true)) != true:
            nodes[
                f"the label {REPLICAS_LABEL} is {shown}, but the agent offers {true}; remove the "
                "label, or give GPU feature discovery the same config as the agent"
            ].append(name)
    for sentence, found in nodes.items():
        problem, _, fix = sentence.partition("; ")
        yield warning(f"On {listed(found, 3)}: {problem}", fix or "Edit the sharing config.")
