"""Read a pod's demand, its allocation, and its footprint on a node."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from fractions import Fraction

from msgspec.structs import replace

from gpuslice.domain import names
from gpuslice.domain.allocation import (
    Allocation,
    RecordError,
    check_allocation,
    decode_allocation,
    peak_shares,
)
from gpuslice.domain.demand import (
    MAX_GPU_CONTAINERS,
    ContainerDemand,
    Demand,
    Role,
    parse_card_filter,
    parse_policy,
    parse_scope,
    with_exclusive_cards,
)
from gpuslice.domain.footprint import Footprint, footprint_of
from gpuslice.domain.inventory import NOTHING, Gpu, Share
from gpuslice.domain.koordinator_record import decode_koordinator_record
from gpuslice.domain.memory_limit import MemoryLimit, check_limit, parse_limits
from gpuslice.domain.quantity import Quantity, QuantityError, parse_quantity
from gpuslice.domain.request import RequestError, parse_request
from gpuslice.domain.resize import Resize
from gpuslice.kube.affinity import required_models
from gpuslice.kube.autoscalers import is_stand_in
from gpuslice.kube.objects import Container, Pod
from gpuslice.kube.partitions import partitions_in
from gpuslice.kube.pod_requests import pod_requests
from gpuslice.kube.resizes import as_resized, record_on, resize_of

UNFINISHED = "status.phase!=Succeeded,status.phase!=Failed"
SUCCEEDED = "status.phase=Succeeded"
# A securityContext that is acceptable at every Pod Security level.
RESTRICTED = {
    "runAsNonRoot": True,
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "seccompProfile": {"type": "RuntimeDefault"},
}
# Keeps sums of absurd CPU and RAM requests within 64 bits.
_MAX_HOST_AMOUNT = 1 << 52


def containers_of(pod: Pod) -> Iterator[tuple[Container, Role]]:
    """Every container, in the order in which the kubelet admits and starts them."""
    for container in pod.spec.init_containers or ():
        yield container, Role.SIDECAR if container.restart_policy == "Always" else Role.INIT
    for container in pod.spec.containers or ():
        yield container, Role.APP


def resources_of(container: Container) -> dict[str, Quantity]:
    return container.resources.requests | container.resources.limits


def demand_of(pod: Pod) -> Demand:
    """Raises RequestError for a pod that could run nowhere."""
    if pod.metadata.unreadable:
        raise RequestError(f"the pod cannot be read: {pod.metadata.unreadable}")
    if is_stand_in(pod):
        return Demand()
    annotations = pod.metadata.annotations
    containers = with_exclusive_cards(_gpu_containers(pod), annotations)
    gpu_names = {container.name for container in containers}
    return replace(
        _totals_of(pod),
        containers=containers,
        cards=parse_card_filter(annotations if containers else {}),
        scope=parse_scope(annotations if containers else {}),
        memory_limit=_largest(_checked_limits(pod, containers)),
        isolation=pod.metadata.labels.get(names.ISOLATION_PROVIDER, "").lower(),
        node_models=required_models(pod.spec),
        node_policy=parse_policy(annotations, names.NODE_POLICY),
        card_policy=parse_policy(annotations, names.CARD_POLICY),
        reaches_agent=all(
            _amount(container.resources.limits.get(names.GPU_SHARED, 0)) > 0
            for container, _ in containers_of(pod)
            if container.name in gpu_names
        ),
        names_runtime_class=bool(pod.spec.runtime_class_name),
    )


def allocation_of(pod: Pod) -> Allocation:
    """What a bound pod holds, after any resize. Raises RecordError."""
    return as_resized(pod, first_allocation_of(pod))


def first_allocation_of(pod: Pod) -> Allocation:
    """A bound pod's own record. Raises RecordError if it is missing or cannot be trusted."""
    text = pod.metadata.annotations.get(names.ALLOCATION)
    if text is None:
        raise RecordError(f"annotation {names.ALLOCATION} is missing, so gpuslice did not place it")
    try:
        allocation = decode_allocation(text)
        demand = Demand(containers=_gpu_containers(pod))
        check_allocation(allocation, pod.metadata.uid, pod.spec.node_name, demand)
    except (RecordError, RequestError) as error:
        raise RecordError(f"annotation {names.ALLOCATION}: {error}") from None
    return allocation


def resize_on(pod: Pod) -> Resize | None:
    """None unless it has a record that can be read."""
    with suppress(RecordError):
        return resize_of(pod, first_allocation_of(pod)) if record_on(pod) else None
    return None


def headroom_of(pod: Pod, gpu: Gpu) -> dict[str, int]:
    """By container: how much of the card its limit lets it use beyond its grant."""
    limits = memory_limits_of(pod)
    with suppress(RecordError):
        return {
            grant.container: max(limits[grant.container].on(gpu.memory_bytes) - it.memory_bytes, 0)
            for grant in (allocation_of(pod).grants if limits else ())
            for it in grant.slices
            if it.uuid == gpu.uuid and grant.container in limits
        }
    return {}


def memory_limits_of(pod: Pod) -> dict[str, MemoryLimit]:
    """By container. A running pod whose annotation has been spoilt has none."""
    if names.MEMORY_LIMIT in pod.metadata.annotations:
        with suppress(RequestError):
            return _limits(pod, _gpu_containers(pod))
    return {}


def _limits(pod: Pod, containers: Iterable[ContainerDemand]) -> dict[str, MemoryLimit]:
    lasting = [it.name for it in containers if it.role is not Role.INIT]
    return parse_limits(pod.metadata.annotations, lasting)


def _checked_limits(pod: Pod, containers: tuple[ContainerDemand, ...]) -> Iterable[MemoryLimit]:
    limits = _limits(pod, containers)
    for container in (it for it in containers if it.name in limits):
        check_limit(container.name, limits[container.name], container.request)
    return limits.values()


def _largest(limits: Iterable[MemoryLimit]) -> MemoryLimit | None:
    return max(limits, key=lambda it: (it.memory_ratio, it.memory_bytes), default=None)


def footprint_on_node(pod: Pod) -> Footprint:
    """What a bound pod takes. Never raises: what cannot be read is the footprint's fault."""
    host = _totals_of(pod)
    try:
        footprint = footprint_of(pod.spec.node_name, host, _gpu_shares(pod))
    except RecordError as error:
        return footprint_of(pod.spec.node_name, host, {}, f"pod {pod.metadata.key}: {error}")
    if footprint.shares and (limit := _largest(memory_limits_of(pod).values())):
        footprint = replace(footprint, memory_limit=limit)
    if footprint.shares and (resize := resize_on(pod)):
        footprint = replace(footprint, revision=resize.revision)
    is_daemon = footprint.shares and pod.metadata.is_daemon
    return replace(footprint, of_a_daemon=True) if is_daemon else footprint


def _gpu_shares(pod: Pod) -> dict[str, Share]:
    if pod.metadata.unreadable:
        raise RecordError(f"it cannot be read: {pod.metadata.unreadable}")
    asked = {
        name
        for container, _ in containers_of(pod)
        for name, quantity in resources_of(container).items()
        if (name in names.SLICE_RESOURCES or name == names.NVIDIA_GPU) and _amount(quantity)
    }
    annotations = pod.metadata.annotations
    if asked & names.SLICE_RESOURCES and (
        names.ALLOCATION in annotations or names.KOORDINATOR_ALLOCATION not in annotations
    ):
        shares = peak_shares(allocation_of(pod).grants)
        # Where the two records disagree one was edited, and the larger one is the safe one.
        try:
            theirs = _koordinator_shares(pod)
        except RecordError:
            return shares
        return shares | {
            card: share.peak(shares.get(card, NOTHING)) for card, share in theirs.items()
        }
    # Koordinator's own scheduler placed it. A pod that asks for nothing holds nothing.
    return _koordinator_shares(pod) if asked and names.KOORDINATOR_ALLOCATION in annotations else {}


def _koordinator_shares(pod: Pod) -> dict[str, Share]:
    key = names.KOORDINATOR_ALLOCATION
    try:
        return decode_koordinator_record(pod.metadata.annotations.get(key, ""))
    except RecordError as error:
        raise RecordError(f"annotation {key}: {error}") from None


def _gpu_containers(pod: Pod) -> tuple[ContainerDemand, ...]:
    found = []
    for container, role in containers_of(pod):
        try:
            request = parse_request(resources_of(container))
        except RequestError as error:
            raise RequestError(f"container {container.name[:63]!r}: {error}") from None
        if request is not None:
            found.append(ContainerDemand(container.name, role, request))
    if len(found) > MAX_GPU_CONTAINERS:
        raise RequestError(f"at most {MAX_GPU_CONTAINERS} containers of a pod can ask for a GPU")
    if len({container.name for container in found}) < len(found):
        raise RequestError("two containers that ask for a GPU have the same name")
    return tuple(found)


def _totals_of(pod: Pod) -> Demand:
    """What it asks of a node's totals."""
    requests = pod_requests(pod)
    cpu_millis, ram_bytes = requests.get("cpu", 0), requests.get("memory", 0) // 1000
    return Demand(
        partitions=partitions_in(requests),
        cpu_millis=min(cpu_millis, _MAX_HOST_AMOUNT),
        ram_bytes=min(ram_bytes, _MAX_HOST_AMOUNT),
    )


def _amount(quantity: Quantity) -> Fraction:
    try:
        return max(Fraction(0), parse_quantity(quantity))
    except QuantityError:
        # The API server accepts larger exponents than we do.
        return Fraction(_MAX_HOST_AMOUNT)
