"""Small builders of nodes and demands for the packing tests."""

from typing import Any

from gpuslice.domain.demand import ContainerDemand, Demand, Role
from gpuslice.domain.inventory import NOTHING, Gpu, Inventory, Share
from gpuslice.domain.node_state import NodeState
from gpuslice.domain.quantity import GI
from gpuslice.domain.request import GpuRequest
from gpuslice.scheduling.placer import MAX_SCORE, Placer

CARD_BYTES = 100 * GI


def card(index: int, **fields: Any) -> Gpu:
    return Gpu(**{"uuid": f"GPU-{index}", "minor": index, "memory_bytes": CARD_BYTES} | fields)


def node(
    name: str,
    used: list[int | tuple[int, int]],
    *,
    gpus: list[Gpu] | None = None,
    model: str = "T4",
    cores: int = 64,
    used_cores: int = 0,
) -> NodeState:
    """`used` is each card's percent in use, or its percent of compute and of memory."""
    pairs = [each if isinstance(each, tuple) else (each, each) for each in used]
    return NodeState(
        name=name,
        inventory=Inventory(gpus=tuple(gpus or (card(at, model=model) for at in range(len(used))))),
        used=tuple(Share(core, memory * GI, 1) if memory else NOTHING for core, memory in pairs),
        cpu_millis=cores * 1000,
        ram_bytes=512 * GI,
        used_cpu_millis=used_cores * 1000,
    )


def pod(
    core: int = 100, memory: int | None = None, *, count: int = 1, cores: int = 1, **fields: Any
) -> Demand:
    request = GpuRequest(count=count, core=core, memory_ratio=memory or core)
    containers = (ContainerDemand("main", Role.APP, request),) if count else ()
    return Demand(containers=containers, cpu_millis=cores * 1000, **fields)


def placer_of(*nodes: NodeState, seen: list[Demand] | None = None) -> Placer:
    placer = Placer()
    for each in nodes:
        placer.update(each)
    for demand in seen or ():
        placer.learn(demand)
    return placer


def winner(placer: Placer, demand: Demand, *names: str) -> str:
    return names[placer.score(demand, names).index(MAX_SCORE)]


def cards_given(placer: Placer, demand: Demand, name: str) -> list[int]:
    placement = placer.place(demand, name)
    assert isinstance(placement, tuple), placement
    return sorted(int(piece.uuid[4:]) for grant in placement for piece in grant.slices)
