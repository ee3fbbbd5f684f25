"""Nodes and pods as the planner sees them."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

import msgspec

from gpuslice.domain.names import MODEL_LABEL
from gpuslice.domain.sharing import annotations as nos
from gpuslice.domain.sharing.geometry import Layout, count
from gpuslice.domain.sharing.planner import Card, Site, SitePlan, Waiting
from gpuslice.domain.sharing.profiles import mps_gibibytes, profile_of
from gpuslice.kube.fit.totals import requests_of
from gpuslice.kube.full_pod import FullPod
from gpuslice.kube.objects import Node, PodStatus
from gpuslice.kube.partitions import clearance_of, is_routed
from gpuslice.kube.pods import containers_of, resources_of

MAX_PARTITIONS_PER_POD = 64


class _Status(PodStatus):
    nominated_node_name: str = ""


class PlannedPod(FullPod):
    status: _Status = msgspec.field(default_factory=_Status)


@dataclass(frozen=True, kw_only=True)
class NodeLayout:
    site: Site
    # The node's spec, less what its agent could not do.
    spec: nos.Spec
    # The last plan that the agent has finished, and whether that is the latest.
    finished: str
    settled: bool

    @property
    def unused(self) -> set[int]:
        return {index for index in self.spec if not self.site.cards[index].used}

    def next_spec(self, plan: SitePlan | None, returned: Collection[int]) -> nos.Spec:
        kept = {index: wanted for index, wanted in self.spec.items() if index not in returned}
        return {**kept, **(plan.cards if plan else {})}


def layout_of(node: Node) -> NodeLayout | None:
    """None unless our agent partitions this node. Raises AnnotationError."""
    labels, annotations = node.metadata.labels, node.metadata.annotations
    report = nos.read_report(annotations) if nos.is_partitioned(labels) else None
    if report is None:
        return None
    asked, finished = nos.read_spec(annotations), annotations.get(nos.STATUS_PLAN, "")
    settled = finished == annotations.get(nos.SPEC_PLAN, "")
    partitioning = labels[nos.PARTITIONING_LABEL]
    asked = {
        index: it for index, it in asked.items() if all(nos.allows(partitioning, p) for p in it)
    }
    cards, spec = [], {}
    for index, card in enumerate(report.cards):
        # A plan under way counts as done, or its pods would be planned for twice.
        trusted = index in asked and not card.locked and not (card.error and settled)
        free = asked[index] - count(card.used) if trusted else count(card.free)
        if index in asked and (total := free + count(card.used)):
            spec[index] = asked[index] if trusted else total
        shape = report.shapes[card.shape]
        cards.append(Card(shape=shape, used=Layout(card.used), free=free, locked=bool(card.locked)))
    site = Site(partitioning=partitioning, cards=tuple(cards))
    return NodeLayout(site=site, spec=spec, finished=finished, settled=settled)


def is_cleared(pod: PlannedPod, node: Node | None = None) -> bool:
    """A pod that goes through the extender may be held back by its team's max."""
    model = node.metadata.labels.get(MODEL_LABEL, "") if node else None
    clearance = clearance_of(pod)
    return clearance.covers(model) if clearance else not is_routed(pod)


def waiting(pod: PlannedPod) -> Waiting | str | None:
    """The pod's need, or why no plan can meet it. None if it waits for no partition."""
    if pod.spec.node_name or pod.metadata.deletion_timestamp or not pod.unschedulable:
        return None
    # A nominated pod is about to take its victims' partitions.
    if pod.status.nominated_node_name:
        return None
    need = Counter[str]()
    for resource, thousandths in requests_of(pod).items():
        if profile := profile_of(resource):
            need[profile] = thousandths // 1000
    if not need.total():
        return None
    if need.total() > MAX_PARTITIONS_PER_POD:
        return f"a pod can have at most {MAX_PARTITIONS_PER_POD} partitions"
    for container, _ in containers_of(pod):
        asked = {
            profile: str(amount)
            for resource, amount in resources_of(container).items()
            if (profile := profile_of(resource)) and str(amount) != "0"
        }
        if any(map(mps_gibibytes, asked)) and list(asked.values()) != ["1"]:
            return f"container {container.name} can have only one MPS share; ask for a larger one"
    return Waiting(
        key=pod.metadata.key, priority=pod.spec.priority, need=tuple(sorted(need.elements()))
    )
