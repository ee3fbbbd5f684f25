"""The extender's metrics. No label names a pod, so the series stay few."""

from collections import Counter as Tally
from collections.abc import Callable, Iterator

from prometheus_client import Counter, Histogram
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from gpuslice.scheduling.ledger import Ledger

_SECONDS = Histogram(
    "gpuslice_extender_verb_seconds",
    "Time to answer kube-scheduler.",
    ["verb"],
    buckets=(0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.25, 1, 5),
)
FILTER_SECONDS = _SECONDS.labels("filter")
PRIORITIZE_SECONDS = _SECONDS.labels("prioritize")
BIND_SECONDS = _SECONDS.labels("bind")
PREEMPT_SECONDS = _SECONDS.labels("preempt")

_BINDS = Counter("gpuslice_extender_binds", "Binds, by result.", ["result"])
BINDS = _BINDS.labels("bound")
FAILED_BINDS = _BINDS.labels("failed")
PREEMPTED_PODS = Counter("gpuslice_extender_preempted_pods", "Pods evicted for more urgent ones.")

_BY_MODEL = {
    "gpus": "Cards in Devices.",
    "unhealthy_gpus": "Cards that are unhealthy or cordoned.",
    "memory_bytes": "Memory of the cards that are sold in slices.",
    "granted_memory_bytes": "The part of that memory which is promised.",
    "core_percent": "Compute of the cards that are sold in slices, at 100 a card.",
    "granted_core_percent": "The part of that compute which is promised.",
}


class LedgerCollector(Collector):
    def __init__(
        self, ledger: Ledger, waiting: Callable[[], int], active: Callable[[], bool]
    ) -> None:
        self._ledger = ledger
        self._waiting = waiting
        self._active = active

    def collect(self) -> Iterator[GaugeMetricFamily]:
        tallies = {name: Tally[str]() for name in _BY_MODEL}
        placer, closed = self._ledger.placer, 0
        for node in map(placer.node, self._ledger.node_names):
            closed += bool(node.device_fault or (node.allocation_fault and node.gpus))
            for gpu, used in zip(node.gpus, node.used, strict=True):
                capacity, serving = gpu.capacity, gpu.in_service
                values = (
                    1,
                    not gpu.healthy,
                    capacity.memory_bytes * serving,
                    min(used.memory_bytes, capacity.memory_bytes) * serving,
                    capacity.core * serving,
                    min(used.core, capacity.core) * serving,
                )
                for tally, value in zip(tallies.values(), values, strict=True):
                    tally[gpu.model] += value
        for name, tally in tallies.items():
            family = GaugeMetricFamily(
                f"gpuslice_cluster_{name}", _BY_MODEL[name], labels=["model"]
            )
            for model, value in tally.items():
                family.add_metric([model], value)
            yield family
        for name, text, value in (
            ("cluster_closed_nodes", "Nodes whose Device or an allocation is unreadable.", closed),
            ("extender_waiting_pods", "GPU pods that no card has room for.", self._waiting()),
            ("extender_active", "1 while this replica decides, else 0.", self._active()),
        ):
            yield GaugeMetricFamily(f"gpuslice_{name}", text, value)
