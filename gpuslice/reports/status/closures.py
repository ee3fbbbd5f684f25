"""Room that no pod holds, and that a new pod cannot have all the same."""

from collections.abc import Iterator

from gpuslice.domain import names
from gpuslice.domain.inventory import Gpu, Mode
from gpuslice.domain.kept_room import Kept, KeptFor, decode_kept
from gpuslice.domain.node_rules import PREFER_NO_SCHEDULE
from gpuslice.domain.node_state import NodeState
from gpuslice.kube.nodes import allocatable
from gpuslice.kube.objects import Node
from gpuslice.reports.snapshot import Snapshot

# Kubernetes' own taints, by what each says of the node. Pods for GPUs tolerate their owner's.
_DOWN = {
    "node.kubernetes.io/unreachable": "is unreachable",
    "node.kubernetes.io/not-ready": "is not ready",
    "node.kubernetes.io/out-of-service": "is out of service",
    "node.kubernetes.io/network-unavailable": "has no network",
    "node.kubernetes.io/disk-pressure": "is short of disk",
    "node.kubernetes.io/pid-pressure": "is short of process IDs",
}
_IN_PASSING = {
    names.STARTUP_TAINT: "is still starting",
    "ToBeDeletedByClusterAutoscaler": "is being removed",
    "karpenter.sh/disrupted": "is being removed",
}


def why_down(node: Node) -> str:
    """What to say after its name."""
    return _by_taint(node, _DOWN)


def _by_taint(node: Node, words: dict[str, str]) -> str:
    keys = {it.key for it in node.spec.taints if it.effect != PREFER_NO_SCHEDULE}
    return next((words[key] for key in words if key in keys), "")


def node_fault(snapshot: Snapshot, state: NodeState) -> str:
    """Why it takes no new GPU pod."""
    if state.device_fault:
        return f"its Device cannot be read: {state.device_fault}"
    if (node := snapshot.nodes.get(state.name)) is None:
        return "it has a Device but no Node"
    if condition := why_down(node) or _by_taint(node, _IN_PASSING):
        return f"the node {condition}"
    if node.spec.unschedulable:
        return "the node is cordoned"
    if any(gpu.in_service for gpu in state.gpus) and not allocatable(node, names.GPU_SHARED):
        is_agents = state.inventory and state.inventory.served_by_agent
        return "its agent is down" if is_agents else f"the node offers no {names.GPU_SHARED}"
    return state.allocation_fault


def card_fault(gpu: Gpu) -> str:
    """Why it takes no new slice."""
    if not gpu.healthy:
        return "it is unhealthy or cordoned"
    if gpu.mode is Mode.DRAINING:
        return "it is draining"
    return "" if gpu.in_service else "it is not shared as slices"


def kept_on(snapshot: Snapshot, name: str) -> Iterator[Kept]:
    """The room that the extender keeps for pods that wait, or that have yet to be made."""
    node = snapshot.nodes.get(name)
    for kept in decode_kept(node.metadata.annotations.get(names.KEPT_ROOM)) if node else ():
        pod = snapshot.pods.get(kept.uid)
        # The annotation lags behind the pod.
        if kept.kept_for is not KeptFor.POD or (pod and not pod.spec.node_name):
            yield kept
