"""What one pod takes from one node."""

from collections.abc import Iterable, Mapping

from msgspec import Struct

from gpuslice.domain.demand import Demand, Partitions
from gpuslice.domain.inventory import NOTHING, Gpu, Inventory, Share
from gpuslice.domain.koordinator_record import minor_key
from gpuslice.domain.memory_limit import MemoryLimit


class Footprint(Struct, frozen=True, kw_only=True, gc=False):
    node: str
    # The most that the pod ever uses of each card.
    shares: tuple[tuple[str, Share], ...] = ()
    partitions: Partitions = ()
    cpu_millis: int = 0
    ram_bytes: int = 0
    # Why its GPU allocation cannot be read.
    fault: str = ""
    # Whether every node has such a pod, which then comes and goes with it.
    of_a_daemon: bool = False
    memory_limit: MemoryLimit | None = None
    # Of the record of its last resize.
    revision: int = 0

    @property
    def requests(self) -> dict[str, int]:
        """As far as it tells them, in thousandths."""
        host = {"cpu": self.cpu_millis, "memory": self.ram_bytes * 1000, "pods": 1000}
        return host | {resource: 1000 * count for resource, count in self.partitions}

    def headroom_on(self, gpu: Gpu) -> int:
        """How much of the card it may use beyond its share."""
        limit, share = self.memory_limit, dict(self.shares).get(gpu.uuid)
        return max(limit.on(gpu.memory_bytes) - share.memory_bytes, 0) if limit and share else 0

    @property
    def occupies_node(self) -> bool:
        """Whether the node has slices that would be missed if it went."""
        return bool(self.shares or self.fault) and not self.of_a_daemon


def footprint_of(
    node: str, demand: Demand, shares: Mapping[str, Share], fault: str = ""
) -> Footprint:
    return Footprint(
        node=node,
        shares=tuple(sorted(shares.items())),
        partitions=demand.partitions,
        cpu_millis=demand.cpu_millis,
        ram_bytes=demand.ram_bytes,
        fault=fault,
        memory_limit=demand.memory_limit,
    )


def held_by_card(footprints: Iterable[Footprint], inventory: Inventory) -> dict[str, Share]:
    """By UUID, also for cards that the inventory no longer lists."""
    uuids = {minor_key(gpu.minor): gpu.uuid for gpu in inventory.gpus}
    held: dict[str, Share] = {}
    for footprint in footprints:
        for card, share in footprint.shares:
            uuid = uuids.get(card, card)
            held[uuid] = held.get(uuid, NOTHING) + share
    return held
