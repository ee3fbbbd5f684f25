"""Pods that ask for plain nvidia.com/gpu, which cards that are sold in slices do not serve."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from gpuslice.domain import names
from gpuslice.domain.demand import ContainerDemand
from gpuslice.domain.request import RequestError, parse_request
from gpuslice.kube.nodes import allocatable
from gpuslice.kube.objects import Pod
from gpuslice.kube.pods import containers_of, demand_of, resources_of
from gpuslice.reports.base import listed
from gpuslice.reports.doctor.findings import Finding, warning
from gpuslice.reports.snapshot import Snapshot

_HOW = (
    f"Label the pod or its namespace {names.CONVERT_NVIDIA_GPU}=true, and create the pod again. "
    "The chart value webhook.convertNvidiaGpu opts in the whole cluster."
)


def opt_in_advice(snapshot: Snapshot, pod: Pod, nodes: Sequence[str]) -> Iterator[str]:
    """`nodes` are those that nothing but the resource rules out."""
    idle = _nodes_with_idle_cards(snapshot, pod, nodes)
    if idle is None:
        return
    only = f"serve {names.NVIDIA_GPU} only to pods that opt in"
    sliced = [name for name in nodes if any(gpu.in_service for gpu in snapshot.state(name).gpus)]
    if idle:
        yield f"Cards are idle on {listed(idle, 3)}, but they {only}. {_HOW}"
    elif sliced and not _is_offered(snapshot, nodes):
        yield f"Even once they are free, the cards of {listed(sliced, 3)} {only}. {_HOW}"


def check_requests(snapshot: Snapshot) -> Iterator[Finding]:
    nodes = sorted(name for name, node in snapshot.nodes.items() if not node.spec.unschedulable)
    offered = _is_offered(snapshot, nodes)
    waiting = [
        pod.metadata.key
        for pod in snapshot.pods.values()
        if not (pod.spec.node_name or pod.metadata.deletion_timestamp)
        and (pod.unschedulable or not offered)
        and _nodes_with_idle_cards(snapshot, pod, nodes)
    ]
    if waiting:
        waits = "waits" if len(waiting) == 1 else "wait"
        yield warning(
            f"{listed(waiting, 3)} {waits} for {names.NVIDIA_GPU} beside idle cards, which serve "
            "it only to pods that opt in.",
            _HOW,
        )


def _is_offered(snapshot: Snapshot, nodes: Sequence[str]) -> bool:
    return any(allocatable(snapshot.nodes[name], names.NVIDIA_GPU) for name in nodes)


def _nodes_with_idle_cards(snapshot: Snapshot, pod: Pod, nodes: Sequence[str]) -> list[str] | None:
    """Where the pod would fit once converted. None if there is nothing to convert."""
    try:
        demand = demand_of(pod)
        converted = tuple(
            ContainerDemand(container.name, role, request)
            for container, role in containers_of(pod)
            if (request := parse_request(resources_of(container), convert_nvidia_gpu=True))
        )
    except RequestError:
        return None
    if len(converted) == len(demand.containers):
        return None
    demand = replace(demand, containers=converted, reaches_agent=True, names_runtime_class=True)
    return snapshot.view.with_cards_for(demand, nodes)
