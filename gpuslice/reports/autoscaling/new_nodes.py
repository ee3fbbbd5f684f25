"""What a node would show once it has started."""

from collections.abc import Sequence

from msgspec.structs import replace

from gpuslice.domain import names
from gpuslice.domain.errors import UserError
from gpuslice.domain.inventory import MAX_GPUS_PER_NODE, SLOTS_PER_GPU, Gpu, Inventory
from gpuslice.kube.autoscalers import HOSTNAME
from gpuslice.kube.objects import Metadata, Node, NodeStatus
from gpuslice_reconciler.framework import Hardware, NodeView
from gpuslice_reconciler.gpu_plugin import GpuPlugin


def parse_node_type(text: str, argument: str) -> tuple[str, int]:
    model, _, cards = (word.strip() for word in text.lower().partition(":"))
    is_number = cards.isascii() and cards.isdecimal() and len(cards) < 10
    if not (any(map(str.isalnum, model)) and is_number and 0 < int(cards) <= MAX_GPUS_PER_NODE):
        raise UserError(
            f"{argument}: {text[:40]!r} is not MODEL:COUNT, such as h100:8, "
            f"with 1 to {MAX_GPUS_PER_NODE} cards"
        )
    return model, int(cards)


def fresh_cards(node: str, gpus: Sequence[Gpu], cards: int) -> tuple[Gpu, ...]:
    """Healthy cards of the same kind, that are sold in slices."""
    kinds = (gpus[minor % len(gpus)] for minor in range(cards))
    return tuple(
        Gpu(
            uuid=f"GPU-{node}-{minor}",
            minor=minor,
            model=gpu.model,
            memory_bytes=gpu.memory_bytes,
            core=gpu.core,
            memory_percent=gpu.memory_percent,
            numa_node=gpu.numa_node,
            pcie_id=gpu.pcie_id,
        )
        for minor, gpu in enumerate(kinds)
    )


def reconciled(name: str, node: Node, inventory: Inventory) -> Node:
    """With the resources and labels that the reconciler and the kubelet would give it."""
    wanted = GpuPlugin().calculate(NodeView(), Hardware(inventory=inventory))
    amounts = {names.GPU_SHARED: SLOTS_PER_GPU * len(inventory.gpus), **wanted.resources}
    totals = {key: str(amount) for key, amount in amounts.items() if amount is not None}
    labels = {key: value for key, value in wanted.labels.items() if value is not None}
    return replace(
        node,
        metadata=Metadata(name=name, labels=node.metadata.labels | labels | {HOSTNAME: name}),
        status=NodeStatus(allocatable=node.status.allocatable | totals),
    )
