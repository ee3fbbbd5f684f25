"""A node as placement sees it."""

from collections.abc import Mapping

from msgspec import Struct

from gpuslice.domain.demand import Demand
from gpuslice.domain.inventory import Gpu, Inventory, Share


class NodeState(Struct, frozen=True, kw_only=True):
    name: str
    inventory: Inventory | None = None
    # What is promised of each card, in the inventory's order.
    used: tuple[Share, ...] = ()
    # By UUID: how much more its pods would use if all reached their memory limits.
    headroom: Mapping[str, int] = {}
    # The node's allocatable CPU and RAM, and what pods ask for.
    cpu_millis: int = 0
    ram_bytes: int = 0
    used_cpu_millis: int = 0
    used_ram_bytes: int = 0
    # How many pods have slices.
    occupants: int = 0
    # Why the node's Device, or some pod's allocation, cannot be read. Either closes the node,
    # since any of its cards may then be in use.
    device_fault: str = ""
    allocation_fault: str = ""
    # The provider that the Node's label names, in lower case.
    labelled_isolation: str = ""

    @property
    def gpus(self) -> tuple[Gpu, ...]:
        return self.inventory.gpus if self.inventory else ()

    @property
    def isolation(self) -> str:
        """Our agent says what it runs. Of another publisher only a label tells."""
        if self.inventory is None:
            return ""
        labelled = "" if self.inventory.served_by_agent else self.labelled_isolation
        return labelled or self.inventory.enforcement.provider

    @property
    def free_compute(self) -> int:
        """In percent of a card."""
        return sum(max(gpu.core - it.core, 0) for gpu, it in zip(self.gpus, self.used, strict=True))

    def host_shortfall(self, demand: Demand) -> dict[str, int]:
        """The CPU and RAM that it lacks. One that has not reported them has plenty."""
        return {
            resource: used + wanted - size
            for resource, size, used, wanted in (
                ("cpu", self.cpu_millis, self.used_cpu_millis, demand.cpu_millis),
                ("memory", self.ram_bytes, self.used_ram_bytes, demand.ram_bytes),
            )
            if wanted and 0 < size < used + wanted
        }

    def hosts(self, demand: Demand) -> bool:
        return not self.host_shortfall(demand)

    def free(self, card: int) -> Share:
        assert self.inventory
        gpu, used = self.inventory.gpus[card], self.used[card]
        size = gpu.capacity
        # Not off the capacity: a node whose totals shrank would fail pods that it has admitted.
        memory_bytes = size.memory_bytes - used.memory_bytes - gpu.unmanaged_bytes
        return Share(size.core - used.core, memory_bytes, size.slots - used.slots)
