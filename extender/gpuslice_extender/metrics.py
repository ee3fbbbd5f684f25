"""The extender's metrics. No label names a pod, so the series stay few."""

from collections.abc import Callable, Iterator

from prometheus_client import Counter, Gauge, Histogram
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from gpuslice.domain.reasons import Reason
from gpuslice.domain.team_tree import BOUNDLESS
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
EVICTED_PODS = {
    reason: Counter(f"gpuslice_extender_{name}_pods", f"Pods evicted {text}.")
    for reason, name, text in (
        (Reason.PREEMPTED, "preempted", "for more urgent ones"),
        (Reason.RECLAIMED, "reclaimed", "from borrowed room"),
        (Reason.REBALANCED, "rebalanced", "from teams far over their fair share"),
        (Reason.RELEASED, "released", "from part-bound gangs"),
        (Reason.BURST, "burst", "from memory beyond their request"),
        (Reason.MOVED, "moved", "to a slice elsewhere"),
        (Reason.OVER_GRANT, "over_grant", "for staying over their memory grant"),
        (Reason.IDLE, "idle_stopped", "for being idle while others wait"),
        (Reason.DISPLACED, "displaced", "as opportunistic, for their room"),
        (Reason.YIELDED, "yielded", "as opportunistic, for their compute"),
    )
}
STAND_INS = Gauge("gpuslice_extender_stand_ins", "Waiting pods for which new nodes are asked.")
_TURNS = Counter("gpuslice_extender_gang_turns", "Turns of gangs, by result.", ["result"])
BOUND_TURNS = _TURNS.labels("bound")
FAILED_TURNS = _TURNS.labels("failed")

_BY_MODEL = {
    "gpus": "Cards in Devices.",
    "unhealthy_gpus": "Cards that are unhealthy or cordoned.",
    "memory_bytes": "Memory of the cards that are sold in slices.",
    "granted_memory_bytes": "The part of that memory which is promised.",
    "core_percent": "Compute of the cards that are sold in slices, at 100 a card.",
    "granted_core_percent": "The part of that compute which is promised.",
}
_BY_TEAM = {
    "used": "What a team's bound pods have, in the resource's own unit.",
    "min": "What its ElasticQuota guarantees.",
    "max": "What its ElasticQuota allows.",
}


class SchedulerCollector(Collector):
    def __init__(self, scheduler: Scheduler, active: Callable[[], bool]) -> None:
        self._scheduler = scheduler
        self._active = active

    def collect(self) -> Iterator[GaugeMetricFamily]:
        by_model, closed = self._scheduler.view.totals()
        for name, text in _BY_MODEL.items():
            family = GaugeMetricFamily(f"gpuslice_cluster_{name}", text, labels=["model"])
            for model, totals in by_model.items():
                family.add_metric([model], getattr(totals, name))
            yield family
        yield from self._teams()
        counts = self._scheduler.view.counts()
        for name, text, value in (
            ("extender_waiting_gangs", "Gangs that have unbound members.", counts.waiting_gangs),
            (
                "extender_part_bound_gangs",
                "Gangs that hold cards below their minimum, while other members wait.",
                counts.part_bound_gangs,
            ),
            (
                "extender_reservations",
                "Pods and gangs for which room is left to drain.",
                counts.reservations,
            ),
            ("cluster_closed_nodes", "Nodes whose Device or an allocation is unreadable.", closed),
            (
                "extender_waiting_pods",
                "GPU pods that have no slice yet.",
                self._scheduler.waiting_pods,
            ),
            ("extender_active", "1 while this replica decides, else 0.", self._active()),
        ):
            yield GaugeMetricFamily(f"gpuslice_{name}", text, value)

    def _teams(self) -> Iterator[GaugeMetricFamily]:
        families = {
            name: GaugeMetricFamily(f"gpuslice_team_{name}", text, labels=["team", "resource"])
            for name, text in _BY_TEAM.items()
        }
        for quota, used in self._scheduler.view.teams():
            for resource, (unit, scale) in quota.resources.items():
                amounts = used.get(unit, 0), quota.min.get(unit, 0), quota.max.get(unit)
                for family, amount in zip(families.values(), amounts, strict=True):
                    if amount is not None and amount < BOUNDLESS:
                        family.add_metric([quota.name, resource], float(amount / scale))
        yield from families.values()
