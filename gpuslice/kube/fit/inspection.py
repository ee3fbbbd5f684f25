"""Whether kube-scheduler would accept each member of a clearance, once its victims are gone.

It has not said so, since it knows neither of gangs nor of teams. So its filters are worked out
here, and a node about which there is doubt is refused.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import chain

import msgspec

from gpuslice.kube.api import Api
from gpuslice.kube.claims import rules_of_claim
from gpuslice.kube.fit.clashes import (
    Match,
    clash_in_topology,
    clash_on_one_node,
    counts_towards,
    may_depend_on,
)
from gpuslice.kube.fit.needs import MIRROR
from gpuslice.kube.fit.totals import node_objection
from gpuslice.kube.full_pod import FullPod
from gpuslice.kube.informer import field_equals, list_all
from gpuslice.kube.objects import Node
from gpuslice.kube.pods import UNFINISHED
from gpuslice.kube.resources import NODES, PODS
from gpuslice.scheduling.room.search import Clearance
from gpuslice.scheduling.scheduler import Scheduler

# A pod, and the name of the node that it is or would be on.
Sited = tuple[FullPod, str]


class Inspector:
    """Reads each thing once, so make one for each search."""

    def __init__(self, api: Api, scheduler: Scheduler) -> None:
        self._api = api
        self._nodes = scheduler.nodes
        self._by_claim: dict[str, set[str]] = {}
        self._on_node: dict[str, tuple[Node | None, list[FullPod]]] = {}

    async def refused_nodes(
        self, clearance: Clearance, pods: Mapping[str, FullPod], known: Collection[FullPod]
    ) -> set[str]:
        """`pods` has the members, by UID. `known` are the pods of their namespaces."""
        going, refused = {*clearance.victims, *clearance.awaited}, set[str]()
        members = [(pods[uid], promise.node) for uid, promise in clearance.members.items()]
        for name in {promise.node for promise in clearance.victims.values()}:
            _, there = await self._read(name)
            # Evicting a static pod would remove only its mirror.
            if any(it.metadata.uid in going and MIRROR in it.metadata.annotations for it in there):
                refused.add(name)
        return refused.union(*await self.refusals(members, going, known))

    async def refusals(
        self, members: Sequence[Sited], going: Collection[str], known: Collection[FullPod]
    ) -> list[set[str]]:
        """For each member: nothing, or its node and any others that have the same fault."""
        staying = [(it, it.spec.node_name) for it in known if it.spec.node_name]
        staying = [each for each in staying if each[0].metadata.uid not in going]
        refusals = [set[str]() for _ in members]
        for index, ((pod, name), refused) in enumerate(zip(members, refusals, strict=True)):
            for claim in pod.volume_claims:
                if name in (barred := await self._barred_by(claim)):
                    refused |= barred
            node, there = await self._read(name)
            beside = [it for it in there if it.metadata.uid not in going]
            beside += [it for it, its_node in members[:index] if its_node == name]
            if node is None or not _fits_beside(pod, node, beside):
                refused.add(name)
            if pod.pod_affinity.required_terms or pod.pod_anti_affinity.required_terms:
                others = [*staying, *members[:index], *members[index + 1 :]]
                if key := self._broken_affinity(pod, name, others):
                    refused |= self._like(name, key)
            if key := self._broken_spread(pod, name, chain(staying, members[:index])):
                refused |= self._like(name, key) - {it for _, it in members[:index]} | {name}
        return refusals

    def _like(self, name: str, key: str) -> set[str]:
        """The nodes that have the same value of a label."""
        value = self._nodes.labels(name).get(key)
        return {it for it in self._nodes.names if self._nodes.labels(it).get(key) == value}

    def _broken_affinity(self, pod: FullPod, name: str, others: Sequence[Sited]) -> str | None:
        """The topology key of a term that rules the node out."""

        def near(key: str) -> Iterable[FullPod]:
            value, labels = self._nodes.labels(name).get(key), self._nodes.labels
            return (it for it, node in others if value and labels(node).get(key) == value)

        for key in (term.topology_key for term in pod.pod_anti_affinity.required_terms):
            if any(clash_in_topology(pod, it, {key: ""}) is Match.YES for it in near(key)):
                return key
        # The first of its kind may go anywhere.
        if may_depend_on(pod, pod) and not any(may_depend_on(pod, it) for it, _ in others):
            return None
        keys = (term.topology_key for term in pod.pod_affinity.required_terms)
        return next(
            (key for key in keys if not any(may_depend_on(pod, it) for it in near(key))), None
        )

    def _broken_spread(self, pod: FullPod, name: str, before: Iterable[Sited]) -> str | None:
        constraints, labels = pod.spread_constraints("DoNotSchedule"), self._nodes.labels
        others = list(before) if constraints else []
        for spread in constraints:
            key, suitable = spread.topology_key, self._nodes.suitable(pod.node_rules)
            counts = Counter(dict.fromkeys((labels(it).get(key) for it in suitable), 0))
            counts.update(
                labels(node).get(key)
                for other, node in others
                if node in suitable and counts_towards(spread, pod, other)
            )
            counts.pop(None, None)
            after = counts[labels(name).get(key)] + counts_towards(spread, pod, pod)
            if key not in labels(name) or after - min(counts.values(), default=0) > spread.max_skew:
                return key
        return None

    async def _read(self, name: str) -> tuple[Node | None, list[FullPod]]:
        if name not in self._on_node:
            body = await self._api.find(NODES, name)
            selector = f"{field_equals('spec.nodeName', name)},{UNFINISHED}"
            self._on_node[name] = (
                None if body is None else msgspec.json.decode(body, type=Node),
                await list_all(self._api, PODS, FullPod, field_selector=selector),
            )
        return self._on_node[name]

    async def _barred_by(self, key: str) -> set[str]:
        if key not in self._by_claim:
            rules = await rules_of_claim(self._api, key)
            self._by_claim[key] = {*self._nodes.names} - {*self._nodes.matching(rules)}
        return self._by_claim[key]


def _fits_beside(pod: FullPod, node: Node, others: Sequence[FullPod]) -> bool:
    return not node_objection(pod, node, others) and not any(
        clash_on_one_node(pod, other)
        or clash_in_topology(pod, other, node.metadata.labels) is Match.YES
        for other in others
    )
