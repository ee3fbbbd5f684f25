"""Use beside grants, for Prometheus. Made at each scrape: only tallies outlive their container."""

import time
from collections.abc import Callable, Iterable, Iterator
from typing import Protocol

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from gpuslice.domain import names
from gpuslice.domain.allocation import peak_shares
from gpuslice.domain.holding import NO_TEAM
from gpuslice.domain.inventory import NOTHING, Inventory, Share
from gpuslice_nodeagent.metering.reading import Reading
from gpuslice_nodeagent.metering.tally import Tallies
from gpuslice_nodeagent.metering.workload import workload_of
from gpuslice_nodeagent.pods.watch import NodePods

_CARD = ("node", "uuid")
_CONTAINER = (*_CARD, "namespace", "pod", "container")
# `slice` and `run` tell a tally from every other, whatever a scrape does to the other labels.
_TALLY = (*_CONTAINER, "slice", "run")
_FACTS = ("pod_uid", "workload", "role", "model", "start", "gpus", "core", "bytes", "card_bytes")
# Not `team`, which many a Prometheus adds to all that it scrapes.
_PAYERS = {"charged_team": names.TEAM, "charged_department": names.DEPARTMENT}
_FAMILIES = {
    "agent_metering": ("1 while the last reading of the cards is recent.", ("node",)),
    "gpu_memory_bytes": ("Usable memory.", _CARD),
    "gpu_memory_granted_bytes": ("Memory granted to pods.", _CARD),
    "gpu_memory_used_bytes": ("Memory in use.", _CARD),
    "gpu_memory_unmanaged_bytes": ("Memory held by processes that belong to no grant.", _CARD),
    "gpu_memory_untraced_bytes": ("Memory in use that no process accounts for.", _CARD),
    "gpu_core_granted_percent": ("Compute granted to pods.", _CARD),
    "gpu_core_used_percent": ("Compute in use.", _CARD),
    "container_memory_granted_bytes": ("GPU memory granted.", _CONTAINER),
    "container_memory_used_bytes": ("GPU memory held.", _CONTAINER),
    "container_core_granted_percent": ("GPU compute granted.", _CONTAINER),
    "container_core_used_percent": ("GPU compute in use.", _CONTAINER),
    "container_granted_gpus": ("The larger of its parts of compute and memory.", _CONTAINER),
    "container_idle_seconds": ("How long it has done no compute.", _CONTAINER),
    "slice_info": ("What a slice is, and whose.", (*_TALLY, *_FACTS, *_PAYERS)),
    "slice_held_seconds_total": ("Time since its pod started.", _TALLY),
    "slice_measured_seconds_total": ("Time in which its compute was known.", _TALLY),
    "slice_idle_seconds_total": ("Time in pauses of 15 minutes or more.", _TALLY),
    "slice_compute_gpu_seconds_total": ("Compute used, in seconds of the whole card.", _TALLY),
    "slice_memory_gpu_seconds_total": ("Memory held, in seconds of the whole card.", _TALLY),
    "slice_memory_bytes": ("The memory held now.", _TALLY),
    "slice_memory_peak_bytes": ("The most memory held.", _TALLY),
    "slice_untraced_peak_bytes": ("The most untraced memory that could be its own.", _TALLY),
    "slice_core_peak_percent": ("Compute used in its busiest minute.", _TALLY),
    "pod_label_time_seconds": ("When a label was first seen.", ("node", "pod_uid", "key", "value")),
}
_Sample = tuple[str, tuple[str, ...], float]


class _Clock(Protocol):
    def time(self) -> float: ...
    def monotonic(self) -> float: ...


class UseCollector(Collector):
    def __init__(
        self,
        node: str,
        pods: NodePods,
        current: Callable[[], tuple[Inventory, Reading]],
        label_keys: frozenset[str],
        clock: _Clock = time,
    ) -> None:
        self._node = node
        self._pods = pods
        self._current = current
        self._clock = clock
        self._tallies = Tallies(label_keys)
        self._longest_step = 0.0

    def record(self, interval_seconds: float) -> None:
        """Call it after each reading."""
        self._longest_step = max(30, 3 * interval_seconds)
        self._tallies.add(*self._current(), self._clock.time(), self._longest_step)

    def describe(self) -> list[GaugeMetricFamily]:
        """No names are claimed, so that several agents can share a process."""
        return []

    def collect(self) -> Iterable[Metric]:
        inventory, reading = self._current()
        live = (*self._cards(inventory, reading), *_containers(reading))
        at = self._tallies.at
        recent = at is not None and self._clock.monotonic() - at <= self._longest_step
        return _families(self._node, (*live, *_tallied(self._tallies, recent)))

    def _cards(self, inventory: Inventory, reading: Reading) -> Iterator[_Sample]:
        allocations = (record.holding() for record in self._pods.live.value.values())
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
                if card.untraced_bytes is not None:
                    yield "gpu_memory_untraced_bytes", labels, card.untraced_bytes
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


def _tallied(tallies: Tallies, recent: bool) -> Iterator[_Sample]:
    if tallies.at is not None:
        yield "agent_metering", (), recent
    for it in tallies.by_slice.values():
        container = (it.piece.uuid, it.pod.namespace, it.pod.name, it.container)
        if it.seen == tallies.at and it.metered:
            yield "container_granted_gpus", container, it.gpus
            if it.known and recent:
                yield "container_idle_seconds", container, it.quiet_seconds
        labels = (*container, it.id, f"{it.run:.3f}")
        owner = (it.pod.uid, workload_of(it.pod), it.role, it.card.model)
        sizes = (round(it.gpus, 9), it.piece.core, it.piece.memory_bytes, it.card.memory_bytes)
        payers = (_payer(it.pod.annotations.get(key)) for key in _PAYERS.values())
        yield "slice_info", (*labels, *owner, f"{it.start:.3f}", *map(str, sizes), *payers), 1
        yield "slice_held_seconds_total", labels, it.held_seconds
        yield "slice_measured_seconds_total", labels, it.measured_seconds
        yield "slice_idle_seconds_total", labels, it.idle_seconds
        yield "slice_compute_gpu_seconds_total", labels, it.compute_gpu_seconds
        yield "slice_memory_gpu_seconds_total", labels, it.memory_gpu_seconds
        if recent and it.seen == tallies.at and it.memory_bytes is not None:
            yield "slice_memory_bytes", labels, it.memory_bytes
        yield "slice_memory_peak_bytes", labels, it.peak_memory_bytes
        if it.peak_untraced_bytes is not None:
            yield "slice_untraced_peak_bytes", labels, it.peak_untraced_bytes
        yield "slice_core_peak_percent", labels, it.peak_core
    for uid, pairs in tallies.labels.items():
        for pair, since in pairs.items():
            yield "pod_label_time_seconds", (uid, *pair), since


def _payer(annotation: str | None) -> str:
    """Empty if the pod's Binding did not say."""
    return "" if annotation is None else annotation[:253] or NO_TEAM


def _families(node: str, samples: Iterable[_Sample]) -> Iterable[Metric]:
    families: dict[str, CounterMetricFamily | GaugeMetricFamily] = {}
    for name, (text, keys) in _FAMILIES.items():
        kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
        families[name] = kind(f"gpuslice_{name}", text, labels=keys)
    for name, labels, value in samples:
        families[name].add_metric([node, *labels], value)
    return families.values()
