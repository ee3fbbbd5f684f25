"""A cluster and a workload to replay on it."""

from collections.abc import Sequence
from dataclasses import dataclass

from msgspec import Struct

from gpuslice.domain.demand import ANY_MODEL, ContainerDemand, Demand, ModelSet, Role
from gpuslice.domain.inventory import Gpu, Inventory
from gpuslice.domain.node_rules import NO_RULES, NodeRules, NodeTraits
from gpuslice.domain.quantity import GI
from gpuslice.domain.request import GpuRequest

# Traces give memory as a part of a card, so the size itself changes nothing.
CARD_BYTES = 16 * GI


class TraceNode(Struct, frozen=True, kw_only=True):
    name: str
    # Zero where the trace does not say, which sets no limit.
    cpu_millis: int = 0
    ram_bytes: int = 0
    gpus: int
    model: str = ""
    # Only for a node of a live cluster, whose cards and labels are known.
    live: tuple[Inventory, NodeTraits] | None = None

    @property
    def traits(self) -> NodeTraits:
        return self.live[1] if self.live else NodeTraits(name=self.name)

    @property
    def inventory(self) -> Inventory:
        if self.live:
            return self.live[0]
        cards = (
            Gpu(uuid=f"GPU-{self.name}-{at}", minor=at, model=self.model, memory_bytes=CARD_BYTES)
            for at in range(self.gpus)
        )
        return Inventory(gpus=tuple(cards))


class TracePod(Struct, frozen=True, kw_only=True):
    cpu_millis: int = 0
    ram_bytes: int = 0
    gpus: int = 0
    # Percent of each card's compute and memory.
    core: int = 0
    memory: int = 0
    # Empty accepts all.
    models: frozenset[str] = frozenset()
    # Only for a pod of a live cluster: its real request, which the numbers above sum up.
    live: Demand | None = None
    rules: NodeRules = NO_RULES

    @property
    def volume(self) -> float:
        """In percent of a GPU: the mean of compute and memory, over all its cards."""
        return self.gpus * (self.core + self.memory) / 2

    @property
    def demand(self) -> Demand:
        if self.live:
            return self.live
        request = GpuRequest(count=self.gpus, core=self.core, memory_ratio=self.memory)
        return Demand(
            containers=(ContainerDemand("main", Role.APP, request),) if self.gpus else (),
            node_models=ModelSet(self.models) if self.models else ANY_MODEL,
            cpu_millis=self.cpu_millis,
            ram_bytes=self.ram_bytes,
        )


@dataclass(frozen=True)
class Trace:
    nodes: Sequence[TraceNode]
    pods: Sequence[TracePod]

    @property
    def gpus(self) -> int:
        return sum(node.gpus for node in self.nodes)
