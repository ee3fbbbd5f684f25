"""What a probe pod's result says of its node."""

from collections.abc import Iterator

from gpuslice.domain import names
from gpuslice.domain.allocation import Slice
from gpuslice.domain.inventory import Inventory
from gpuslice.domain.quantity import readable_bytes
from gpuslice.kube.objects import Fields
from gpuslice.reports.base import listed
from gpuslice.reports.doctor.findings import Finding, fault, warning
from gpuslice.reports.doctor.limit_checks import FIX

_HAND_OVER = "Read the agent's log on that node, and try naming the platform with agent.platform."


class Seen(Fields):
    nodes: list[str] = []
    cards: list[str] = []
    allocated_bytes: int = 0
    # What a framework would take, given the container's memory fraction.
    fraction_bytes: int = 0
    error: str = ""


def judge(
    node: str, granted: Slice, inventory: Inventory, seen: Seen, neighbour: Seen | None = None
) -> Iterator[Finding]:
    pod = f"A pod on {node} that was granted {granted.uuid}"
    own_nodes = {f"/dev/nvidia{gpu.minor}" for gpu in inventory.gpus if gpu.uuid == granted.uuid}
    if seen.error:
        yield fault(f"{pod} could not use CUDA: {seen.error}", _HAND_OVER)
    elif seen.cards != [granted.uuid]:
        yield fault(f"{pod} saw {listed(seen.cards, 8) or 'no card'}.", _HAND_OVER)
    elif others := sorted(set(seen.nodes) - own_nodes):
        yield fault(f"{pod} also had access to {listed(others, 8)}.", _HAND_OVER)
    elif not seen.allocated_bytes:
        yield fault(f"{pod} could allocate no memory.", f"See gpuslice status {node}")
    elif granted.memory_bytes and seen.allocated_bytes > granted.memory_bytes:
        problem = (
            f"A pod on {node} saw exactly its card, but its memory limit did not hold: it took "
            f"more than its {readable_bytes(granted.memory_bytes)}."
        )
        if inventory.enforcement.provider == "none":
            yield warning(problem, FIX)
        else:
            yield fault(problem, _other_means(inventory))
    elif granted.memory_bytes and not 0.9 < seen.fraction_bytes / granted.memory_bytes < 1.1:
        problem = (
            f"{pod} has a {names.MEMORY_FRACTION_ENV} that comes to "
            f"{readable_bytes(seen.fraction_bytes)}, not to {readable_bytes(granted.memory_bytes)}."
        )
        yield fault(problem, _other_means(inventory))
    elif neighbour and (neighbour.error or not neighbour.allocated_bytes):
        problem = f"A pod on {node} kept to its memory, but its neighbour on the card failed"
        cause = neighbour.error or f"it saw {listed(neighbour.cards, 8) or 'no card'}"
        yield fault(f"{problem}: {cause}", _other_means(inventory))


def _other_means(inventory: Inventory) -> str:
    provider = inventory.enforcement.provider
    return f"The node's isolation is {provider}. Name another in the chart's agent.isolation."
