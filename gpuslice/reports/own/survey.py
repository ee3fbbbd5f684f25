"""One reading of the cluster, divided by namespace."""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

from msgspec.structs import replace

from gpuslice.kube.api import KubeError
from gpuslice.kube.objects import OwnerReference
from gpuslice.reports.explain.dry_run import DryRun
from gpuslice.reports.explain.line import kind_of
from gpuslice.reports.explain.pods import ExplainedPod
from gpuslice.reports.own.ceilings import Ceilings
from gpuslice.reports.own.offers import Offers
from gpuslice.reports.own.prospects import placed_in_line
from gpuslice.reports.own.sight import Sight
from gpuslice.reports.own.stored import Alike, NamespaceReport, Told, short_uid
from gpuslice.reports.own.tally import Tally
from gpuslice.reports.own.waits import RecentWait
from gpuslice.reports.status.cards import CardUse, NodeUse, Selection, totals_of, usage_of
from gpuslice.reports.usage.metering import SliceUse, metering_of


@dataclass
class Group:
    """Like pods of one namespace, or its members of one gang."""

    first: ExplainedPod
    places: dict[str, int] = field(default_factory=dict)


class Survey:
    def __init__(self, dry_run: DryRun, ceilings: Mapping[str, Ceilings] = {}) -> None:
        self.dry_run, self._snapshot = dry_run, dry_run.snapshot
        snapshot, self.at = dry_run.snapshot, dry_run.snapshot.now
        # By namespace and kind, in the order of the line.
        self.groups: dict[str, dict[Hashable, Group]] = {}
        self._in_line = 0
        for place, gang, pods in placed_in_line(dry_run):
            self._in_line = max(self._in_line, place)
            for pod in pods:
                own = self.groups.setdefault(pod.metadata.namespace, {})
                group = own.setdefault(gang or kind_of(dry_run, _as_owned(pod)), Group(pod))
                group.places[short_uid(pod.metadata.uid)] = place
        self._usage = usage_of(snapshot, Selection())
        self._offers = Offers(snapshot, self._usage, ceilings)
        self._nodes = {it.name: it for it in self._usage.nodes}
        self._cards = defaultdict[str, dict[str, list[CardUse]]](dict)
        for node in self._usage.nodes:
            for card in node.cards:
                for namespace in {it.namespace for it in card.pods}:
                    self._cards[namespace].setdefault(node.name, []).append(card)
        # The Devices' own records of use serve, so that no agent is asked.
        self._metering = metering_of(snapshot, dict.fromkeys(self._nodes, KubeError("")))
        self.slices: dict[str, list[SliceUse]] = {}
        for each in self._metering.slices:
            self.slices.setdefault(each.namespace, []).append(each)
        gpus = (gpu for name in self._nodes for gpu in snapshot.state(name).gpus)
        self.card_bytes = {it.uuid: it.memory_bytes for it in gpus}
        in_teams = (name for team in self._usage.teams for name in team.namespaces)
        self.namespaces = {*self.groups, *self._cards, *self.slices, *in_teams}

    def sight(self, namespace: str) -> Sight:
        return Sight.of(self._snapshot, [namespace])

    def report(
        self, namespace: str, told: dict[Hashable, Told], waits: list[RecentWait], tally: Tally
    ) -> NamespaceReport:
        """`told` has, by kind, explanations that have been through the namespace's sight."""
        sight, groups = self.sight(namespace), self.groups.get(namespace, {})
        nodes: list[NodeUse] = [
            replace(self._nodes[name], cards=cards)
            for name, cards in self._cards.get(namespace, {}).items()
        ]
        usage = replace(
            self._usage,
            nodes=nodes,
            totals=totals_of(nodes, sum(len(it.places) for it in groups.values())),
            reservations=[
                it for it in self._usage.reservations if it.pod.startswith(f"{namespace}/")
            ],
        )
        metering = replace(self._metering, slices=self.slices.get(namespace, []))
        return NamespaceReport(
            at=self.at,
            usage=sight.usage(usage),
            metering=sight.metering(metering),
            starts_now=self._offers.to(namespace),
            in_line=self._in_line if groups else 0,
            waiting=[
                Alike(pod=it.first.metadata.name, places=it.places, told=told.get(kind))
                for kind, it in groups.items()
            ],
            recent_waits=waits,
            tally=tally,
        )


def _as_owned(pod: ExplainedPod) -> ExplainedPod:
    """So that like pods with no controller share an explanation too."""
    if pod.metadata.owner_references:
        return pod
    owner = OwnerReference(uid="none", controller=True)
    return replace(pod, metadata=replace(pod.metadata, owner_references=[owner]))
