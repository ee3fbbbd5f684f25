"""Where the reconciler's planner would cut MIG instances or MPS shares for a pod."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

import msgspec

from gpuslice.domain.sharing.annotations import AnnotationError
from gpuslice.domain.sharing.planner import Site, Waiting, plan_partitions
from gpuslice.domain.sharing.profiles import profile_of
from gpuslice.kube.fit.totals import requests_of
from gpuslice.kube.objects import Node
from gpuslice.reports.explain.pods import ExplainedPod
from gpuslice_reconciler.partitioning.views import PlannedPod, layout_of, waiting

_UNSCHEDULABLE = {"conditions": [{"type": "PodScheduled", "reason": "Unschedulable"}]}
# Above any pod's priority.
_FIRST = 1 << 32

# Whether all else lets a pod join some others on a node.
MayRun = Callable[[ExplainedPod, str, Sequence[ExplainedPod]], bool]


def is_partition(resource: str) -> bool:
    return profile_of(resource) is not None


def need_of(pod: ExplainedPod) -> Waiting | str | None:
    """What the reconciler makes of the pod once it waits: its need, an objection, or nothing."""
    if not any(map(is_partition, requests_of(pod))):
        return None
    fields = msgspec.json.encode({"spec": pod.spec, "status": _UNSCHEDULABLE})
    planned = msgspec.json.decode(fields, type=PlannedPod)
    planned.spec.node_name = ""
    return waiting(planned)


@dataclass(frozen=True)
class Partitions:
    """The nodes that are partitioned on demand, and the pods that were planned for on them."""

    sites: Mapping[str, Site] = field(default_factory=dict)
    planned: tuple[tuple[Waiting, str], ...] = ()

    @classmethod
    def of(cls, nodes: Iterable[Node]) -> "Partitions":
        sites = {}
        for node in nodes:
            with suppress(AnnotationError):
                if layout := layout_of(node):
                    sites[node.metadata.name] = layout.site
        return cls(sites)

    def plan(self, pod: ExplainedPod, need: Waiting, copies: int, may_run: MayRun) -> list[str]:
        """A node for each of so many copies of the pod, as far as there are any."""
        pinned = {f"planned/{index}": each for index, each in enumerate(self.planned)}
        batch = [replace(it, key=key, priority=_FIRST) for key, (it, _) in pinned.items()]
        batch += [replace(need, key=f"new/{index}") for index in range(copies)]

        def allowed(key: str, node: str, others: Sequence[str]) -> bool:
            if key in pinned:
                return node == pinned[key][1]
            return may_run(pod, node, [pod for other in others if other not in pinned])

        plans = plan_partitions(self.sites, batch, allowed)
        return [node for node, plan in plans.items() for key in plan.pods if key not in pinned]

    def with_pod(self, need: Waiting, node: str) -> "Partitions":
        return replace(self, planned=(*self.planned, (need, node)))

    def without_pod(self, need: Waiting, node: str) -> "Partitions":
        """Nothing says which partitions a running pod has, so the first of their kind go free."""
        cards = list(self.sites[node].cards)
        for profile in need.need:
            for index, card in enumerate(cards):
                if piece := min((it for it in card.used if it.profile == profile), default=None):
                    free = card.free + Counter([profile])
                    cards[index] = replace(card, used=card.used - {piece}, free=free)
                    break
        return replace(
            self, sites={**self.sites, node: replace(self.sites[node], cards=tuple(cards))}
        )
