"""What would let a pod's GPU request fit."""

from collections.abc import Container, Iterator, Mapping, Sequence

from gpuslice.domain import names
from gpuslice.domain.demand import ContainerDemand, Demand
from gpuslice.domain.eligibility import share_on
from gpuslice.domain.inventory import Gpu, Mode, Share
from gpuslice.domain.node_state import NodeState
from gpuslice.domain.quantity import MI, exact_bytes, readable_bytes
from gpuslice.domain.refusal import Cause, Refusal
from gpuslice.domain.request import GpuRequest
from gpuslice.reports.base import counted, listed
from gpuslice.reports.snapshot import Snapshot
from gpuslice.reports.status.cards import describe_excess
from gpuslice.scheduling.pods import UnboundPod


def describe(request: GpuRequest) -> str:
    cards = "one card" if request.count == 1 else f"each of {request.count} cards"
    if request.memory_ratio == 100:
        return counted(request.count, "whole card")
    if request.core and request.core == request.memory_ratio:
        return f"{request.core}% of {cards}"
    memory = (
        exact_bytes(request.memory_bytes)
        if request.memory_bytes
        else f"{request.memory_ratio}% of the memory"
    )
    return f"{memory}{f' and {request.core}% of the compute' if request.core else ''} on {cards}"


def gpu_advice(
    snapshot: Snapshot,
    demand: Demand,
    refused: Mapping[Refusal, Sequence[str]],
    siblings: Container[str] = (),
    *,
    alone: bool = True,
    sizes: Sequence[str] = (),
) -> Iterator[str]:
    """`refused` holds the nodes that only their cards rule out.

    Room for one pod is of use only if it runs `alone`, and never at the cost of its `siblings`.
    `sizes` is the advice on a smaller request, which gets its place here.
    """
    crowded = [
        snapshot.state(node)
        for refusal, nodes in refused.items()
        if refusal.eviction_may_help and refusal.cause is not Cause.ALLOCATION_UNREADABLE
        for node in nodes
    ]
    if crowded and alone:
        # The container that most nodes lack room for.
        blamed = max(
            (refusal for refusal in refused if refusal.eviction_may_help and refusal.container),
            key=lambda refusal: len(refused[refusal]),
            default=None,
        )
        if blamed and blamed.container:
            yield from _largest_share(demand, blamed.container, crowded)
        yield from sizes
        yield from _pods_in_the_way(snapshot, demand, crowded, siblings)
    for refusal, nodes in refused.items():
        states = [snapshot.state(node) for node in nodes]
        if fix := _fix(refusal, demand, states, only_hope=not crowded):
            yield fix
    yield from () if crowded and alone else sizes


def _usable(node: NodeState, demand: Demand) -> list[tuple[Gpu, Share]]:
    """The cards that the pod could have, with what is free of each, roomiest first."""
    cards = [
        (gpu, free)
        for index, gpu in enumerate(node.gpus)
        if gpu.in_service
        and demand.cards.accepts(gpu)
        and (free := node.free(index)).slots > 0
        and free.memory_bytes >= MI
    ]
    return sorted(cards, key=lambda card: -card[1].memory_bytes)


def _largest_share(
    demand: Demand, container: ContainerDemand, nodes: Sequence[NodeState]
) -> Iterator[str]:
    request = container.request
    who = "It" if len(demand.containers) == 1 else f"Container {container.name}"
    need = f"{who} needs {describe(request)}"
    options = [
        (node.name, cards[: request.count])
        for node in nodes
        if len(cards := _usable(node, demand)) >= request.count
    ]
    if not options:
        where = "no card has room" if request.count == 1 else "no node has room on that many"
        yield f"{need}, and {where}."
        return
    name, cards = max(options, key=lambda option: option[1][-1][1].memory_bytes)
    memory = cards[-1][1].memory_bytes
    core = max(0, min(free.core for _, free in cards))
    where = listed([f"gpu-{gpu.minor}" for gpu, _ in cards], 8)
    compute = f" with {core}% of the compute" if request.core else ""
    share = readable_bytes(memory) + compute
    yield f"{need}; the largest free share is {share} on {where} of {name}."


def _pods_in_the_way(
    snapshot: Snapshot, demand: Demand, nodes: Sequence[NodeState], siblings: Container[str]
) -> Iterator[str]:
    pod, among = UnboundPod(uid="", demand=demand), [node.name for node in nodes]
    if plan := snapshot.scheduler.in_the_way(pod, among, siblings, snapshot.now):
        pods = sorted((snapshot.pods[uid].metadata for uid in plan.awaited), key=lambda it: it.key)
        keys = [pod.key + (" (terminating)" if pod.deletion_timestamp else "") for pod in pods]
        node, ends = plan.placements[pod.uid].node, "end" if keys[1:] else "ends"
        yield f"It fits on {node} once {listed(keys, 5)} {ends}."
    elif len(demand.containers) > 1 and not siblings:
        yield "Its containers would not fit together even on idle cards; ask for less."


def _held_outside_grants(request: GpuRequest, demand: Demand, nodes: Sequence[NodeState]) -> str:
    """About a card that would have the memory if all its users kept to their grants."""
    blocked = [
        (node.name, gpu)
        for node in nodes
        for card, gpu in enumerate(node.gpus)
        if gpu.in_service
        and demand.cards.accepts(gpu)
        and (share := share_on(gpu, request))
        and 0 < share.memory_bytes - node.free(card).memory_bytes <= gpu.unmanaged_bytes
    ]
    if not blocked:
        return ""
    name, gpu = max(blocked, key=lambda card: card[1].unmanaged_bytes)
    where, sentences = f"gpu-{gpu.minor} of {name}", []
    if gpu.over_grant:
        users = listed([describe_excess(excess) for excess in gpu.over_grant], 3)
        sentences.append(f"On {where}, {users}. The room comes back when that use falls or ends.")
    if gpu.outsiders_bytes:
        held = readable_bytes(gpu.outsiders_bytes)
        sentences.append(
            f"Stop the unmanaged processes that hold {held} on {where}. If nvidia-smi lists none, "
            "a pod there uses managed memory beyond its slice."
        )
    return " ".join(sentences)


def _fix(refusal: Refusal, demand: Demand, nodes: Sequence[NodeState], *, only_hope: bool) -> str:
    gpus = [(node.name, gpu) for node in nodes for gpu in node.gpus]
    accepted = [(name, gpu) for name, gpu in gpus if demand.cards.accepts(gpu)]
    match refusal.cause:
        case Cause.NO_SPARE_COMPUTE:
            return (
                "It starts when the pods on those cards are measured to use less. One whose use is "
                f"unknown counts with its whole grant. Or lower {names.OPPORTUNISTIC_CORE}."
            )
        case Cause.UNHEALTHY:
            name, gpu = next((name, gpu) for name, gpu in accepted if not gpu.healthy)
            return f"gpu-{gpu.minor} of {name} is out of service: {gpu.note or 'it is unhealthy'}"
        case Cause.DEVICE_UNREADABLE:
            return f"Delete the Device {nodes[0].name}, so that the agent writes it again: " + (
                nodes[0].device_fault
            )
        case Cause.ALLOCATION_UNREADABLE:
            return f"Delete the pod that keeps new GPU pods off {nodes[0].name}: " + (
                nodes[0].allocation_fault
            )
        case Cause.WEBHOOK_SKIPPED:
            return "The pod missed the webhook. Run gpuslice doctor, then create the pod again."
        case Cause.RUNTIME_CLASS:
            return (
                f"{nodes[0].name} needs runtimeClassName, which the webhook sets on new pods. "
                "Create the pod again; if it still has none, run gpuslice doctor."
            )
        case Cause.UNMANAGED if refusal.container:
            return _held_outside_grants(refusal.container.request, demand, nodes)
        case Cause.ISOLATION if only_hope:
            return "Run a node's agent with that --isolation, or remove the pod's provider label."
        case Cause.OTHER_MODE:
            modes = sorted({gpu.mode.value for _, gpu in accepted} - {Mode.SLICES.value})
            return f"Suitable cards on {nodes[0].name} are in another mode: {listed(modes, 5)}."
        case Cause.TOO_SMALL if only_hope:
            largest = readable_bytes(max(gpu.memory_bytes for _, gpu in accepted))
            return (
                f"The largest card has {largest} of usable memory. Ask for less, or divide the "
                f"request among cards with {names.GPU_SHARED}."
            )
        case Cause.FILTERED_OUT if only_hope:
            models = listed(sorted({gpu.model or "unknown" for _, gpu in gpus}), 8)
            return f"Widen the pod's gpuslice.io/ model or UUID lists. The cards are {models}."
        case Cause.TOO_FEW_GPUS if only_hope:
            most = counted(max(len(node.gpus) for node in nodes), "card")
            return f"A container's cards are all on one node, and these have at most {most}."
    return ""
