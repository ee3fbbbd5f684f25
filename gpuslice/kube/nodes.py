"""Read what a node offers."""

from gpuslice.domain.node_rules import NodeTraits
from gpuslice.domain.quantity import QuantityError, parse_quantity
from gpuslice.kube.objects import Node
from gpuslice.kube.partitions import is_nvidias
from gpuslice.kube.pod_requests import followed, thousandths

_MAX_AMOUNT = 1 << 52


def allocatable(node: Node, resource: str, scale: int = 1) -> int:
    try:
        amount = parse_quantity(node.status.allocatable.get(resource, 0))
    except QuantityError:
        return 0
    return min(int(amount * scale), _MAX_AMOUNT)


def host_allocatable(node: Node) -> tuple[int, int]:
    """Millicores and bytes of RAM."""
    return allocatable(node, "cpu", 1000), allocatable(node, "memory")


def traits_of(node: Node) -> NodeTraits:
    counts = ((it, allocatable(node, it)) for it in node.status.allocatable if is_nvidias(it))
    return NodeTraits(
        name=node.metadata.name,
        labels=node.metadata.labels,
        taints=node.spec.taints,
        unschedulable=node.spec.unschedulable,
        partitions=tuple(sorted(it for it in counts if it[1] > 0)),
        allocatable=followed(thousandths(node.status.allocatable)),
    )
