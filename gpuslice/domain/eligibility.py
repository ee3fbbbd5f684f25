"""What rules a node or a card out for a pod, with no search."""

from msgspec import Struct

from gpuslice.domain.demand import CardFilter, ContainerDemand, Demand
from gpuslice.domain.inventory import Gpu, Share
from gpuslice.domain.node_state import NodeState
from gpuslice.domain.refusal import Cause
from gpuslice.domain.request import GpuRequest


class Gate(Struct, frozen=True, gc=False):
    """All that decides whether a node is open to a pod, whatever its cards have free."""

    device_unreadable: bool
    has_gpus: bool
    served_by_agent: bool
    allocation_unreadable: bool
    isolation: str
    needs_runtime_class: bool


def gate_of(node: NodeState) -> Gate:
    inventory = node.inventory
    return Gate(
        device_unreadable=bool(node.device_fault),
        has_gpus=bool(node.gpus),
        served_by_agent=bool(inventory and inventory.served_by_agent),
        allocation_unreadable=bool(node.allocation_fault),
        isolation=node.isolation,
        needs_runtime_class=bool(inventory and inventory.attachment.needed_handler),
    )


def closed(gate: Gate, demand: Demand) -> Cause | None:
    if gate.device_unreadable:
        return Cause.DEVICE_UNREADABLE
    if not gate.has_gpus:
        return Cause.NO_GPUS
    if gate.served_by_agent and not demand.reaches_agent:
        return Cause.WEBHOOK_SKIPPED
    if gate.needs_runtime_class and not demand.names_runtime_class:
        return Cause.RUNTIME_CLASS
    if demand.isolation not in ("", gate.isolation):
        return Cause.ISOLATION
    return Cause.ALLOCATION_UNREADABLE if gate.allocation_unreadable else None


def share_on(gpu: Gpu, request: GpuRequest) -> Share | None:
    """None if the card cannot give it. Overcommit makes no one slice larger than the card."""
    return request.share_of(gpu) if request.memory_bytes <= gpu.memory_bytes else None


def too_small(gpu: Gpu) -> Cause:
    # A lost card may report no size, so its health is the truer reason.
    return Cause.TOO_SMALL if gpu.healthy or gpu.memory_bytes else Cause.UNHEALTHY


def unsuitable(gpu: Gpu) -> Cause | None:
    if not gpu.healthy:
        return Cause.UNHEALTHY
    return None if gpu.in_service else Cause.OTHER_MODE


def shortage(node: NodeState, container: ContainerDemand, cards: CardFilter) -> Cause | None:
    """The first check, in the order of `Cause`, that leaves the container too few cards."""
    request = container.request
    if len(node.gpus) < request.count:
        return Cause.TOO_FEW_GPUS
    obstacles = [
        _obstacle(gpu, node.free(card), share_on(gpu, request), cards)
        for card, gpu in enumerate(node.gpus)
    ]
    missing = request.count - obstacles.count(None)
    if missing <= 0:
        return None
    nearest_misses = sorted(filter(None, obstacles), key=lambda cause: -cause.value)
    return nearest_misses[missing - 1]


def _obstacle(gpu: Gpu, free: Share, share: Share | None, cards: CardFilter) -> Cause | None:
    if not cards.accepts(gpu):
        return Cause.FILTERED_OUT
    if share is None or not share.within(gpu.capacity):
        return too_small(gpu)
    if cause := unsuitable(gpu):
        return cause
    if share.memory_bytes > free.memory_bytes:
        short = share.memory_bytes - free.memory_bytes
        return Cause.UNMANAGED if short <= gpu.unmanaged_bytes else Cause.MEMORY
    if share.core > free.core:
        return Cause.CORE
    return Cause.SLOTS if share.slots > free.slots else None
