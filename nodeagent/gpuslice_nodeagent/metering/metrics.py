"""Use beside grants, for Prometheus. Made at each scrape, so no series outlives its container."""

from collections.abc import Callable, Iterable, Iterator

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from gpuslice.domain.allocation import peak_shares
from gpuslice.domain.inventory import NOTHING, Inventory, Share
from gpuslice_nodeagent.metering.reading import Reading
from gpuslice_nodeagent.pods.watch import NodePods

_CARD = ("node", "uuid")
_CONTAINER = (*_CARD, "namespace", "pod", "container")
_FAMILIES = {
    "gpu_memory_bytes": ("Usable memory.", _CARD),
    "gpu_memory_granted_bytes": ("Memory granted to pods.", _CARD),
    "gpu_memory_used_bytes": ("Memory held by processes.", _CARD),
    "gpu_memory_unmanaged_bytes": ("Memory held by processes that belong to no grant.", _CARD),
    "gpu_core_granted_percent": ("Compute granted to pods.", _CARD),
    "gpu_core_used_percent": ("Compute in use.", _CARD),
    "container_memory_granted_bytes": ("GPU memory granted.", _CONTAINER),
    "container_memory_used_bytes": ("GPU memory held.", _CONTAINER),
    "container_core_granted_percent": ("GPU compute granted.", _CONTAINER),
    "container_core_used_percent": ("GPU compute in use.", _CONTAINER),
}
_Sample = tuple[str, tuple[str, ...], int]


class UseCollector(Collector):
    def __init__(
        self, node: str, pods: NodePods, current: Callable[[], tuple[Inventory, Reading]]
    ) -> None:
        self._node = node
        self._pods = pods
        self._current = current

    def describe(self) -> list[GaugeMetricFamily]:
        """No names are claimed, so that several agents can share a process."""
        return []

    def collect(self) -> Iterable[GaugeMetricFamily]:
        families = {
            name: GaugeMetricFamily(f"gpuslice_{name}", text, labels=labels)
            for name, (text, labels) in _FAMILIES.items()
        }
        inventory, reading = self._current()
        for name, labels, value in (*self._cards(inventory, reading), *_containers(reading)):
            families[name].add_metric([self._node, *labels], value)
        return families.values()

    def _cards(self, inventory: Inventory, reading: Reading) -> Iterator[_Sample]:
        allocations = (record.allocation for record in self._pods.live.value.values())
        held = [peak_shares(each.grants) for each in allocations if not isinstance(each, str)]
        held += (
            {piece.uuid: Share(piece.core, piece.memory_bytes)}
            for container in reading.containers.values()
            for piece in container.mps_shares
        )
        for gpu in inventory.gpus:
            labels = (gpu.uuid,)
            granted = sum((shares.get(gpu.uuid, NOTHING) for shares in held), NOTHING)
            yield "gpu_memory_bytes", labels, gpu.memory_bytes
            yield "gpu_memory_granted_bytes", labels, granted.memory_bytes
            yield "gpu_core_granted_percent", labels, granted.core
            if card := reading.cards.get(gpu.uuid):
                yield "gpu_memory_used_bytes", labels, card.total.memory_bytes
                yield "gpu_memory_unmanaged_bytes", labels, card.unmanaged.memory_bytes
                if card.core_known:
                    yield "gpu_core_used_percent", labels, min(100, card.total.core)


def _containers(reading: Reading) -> Iterator[_Sample]:
    for container in reading.containers.values():
        pod = container.pod.metadata
        for piece in container.granted:
            labels = (piece.uuid, pod.namespace, pod.name, container.name)
            yield "container_memory_granted_bytes", labels, piece.memory_bytes
            yield "container_core_granted_percent", labels, piece.core
            if (use := reading.use(container, piece.uuid)) is not None:
                yield "container_memory_used_bytes", labels, use.memory_bytes
                if reading.cards[piece.uuid].core_known:
                    yield "container_core_used_percent", labels, min(100, use.core)
