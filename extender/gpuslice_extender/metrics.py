"""The extender's metrics. No label names a pod, so the series stay few."""

from collections.abc import Callable, Iterator

from prometheus_client import Counter, Histogram
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from gpuslice.scheduling.scheduler import Scheduler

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


class SchedulerCollector(Collector):
    def __init__(self, scheduler: Scheduler, active: Callable[[], bool]) -> None:
        self._scheduler = scheduler
        self._active = active

    def collect(self) -> Iterator[GaugeMetricFamily]:
        by_model, closed = self._scheduler.ledger.placer.totals()
        for name, text in _BY_MODEL.items():
            family = GaugeMetricFamily(f"gpuslice_cluster_{name}", text, labels=["model"])
            for model, totals in by_model.items():
                family.add_metric([model], getattr(totals, name))
            yield family
        for name, text, value in (
            ("cluster_closed_nodes", "Nodes whose Device or an allocation is unreadable.", closed),
            (
                "extender_waiting_pods",
                "GPU pods that have no slice yet.",
                self._scheduler.waiting_pods,
            ),
            ("extender_active", "1 while this replica decides, else 0.", self._active()),
        ):
            yield GaugeMetricFamily(f"gpuslice_{name}", text, value)
