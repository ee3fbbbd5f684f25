"""Whether kube-scheduler would accept each pod of a plan, once its victims are gone.

It has not said so, since it knows neither of gangs nor of teams. So its filters are worked out
here, and a node about which there is doubt is refused.
"""

import asyncio
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from itertools import chain

from gpuslice.domain.node_rules import NodeTraits
from gpuslice.kube.fit.clashes import (
    Match,
    clash_in_topology,
    clash_objection,
    counts_towards,
    may_depend_on,
)
from gpuslice.kube.fit.reader import Reader
from gpuslice.kube.fit.totals import node_objection
from gpuslice.kube.full_pod import FullPod
from gpuslice.kube.objects import Node
from gpuslice.scheduling.view import View

# A pod, and the name of the node that it is or would be on.
Sited = tuple[FullPod, str]


class Inspector:
    def __init__(self, reader: Reader, view: View) -> None:
        self._reader = reader
        self._view = view

    async def refusals(self, members: Sequence[Sited], going: Collection[str]) -> list[set[str]]:
        """For each member: nothing, or its node and any others that have the same fault."""
        staying = [it for it in await self._related(members) if it[0].metadata.uid not in going]
        refusals = [set[str]() for _ in members]
        for index, ((pod, name), refused) in enumerate(zip(members, refusals, strict=True)):
            await asyncio.sleep(0)
            for claim in pod.volume_claims:
                allowed = self._view.matching(await self._reader.rules_of_claim(claim))
                if name not in allowed:
                    refused.update({name, *self._view.node_names}.difference(allowed))
            node, there = await self._reader.node(name), await self._reader.pods_on(name)
            beside = [it for it in there if it.metadata.uid not in going]
            beside += [it for it, its_node in members[:index] if its_node == name]
            if node is None or not _fits_beside(pod, node, beside):
                refused.add(name)
            refused |= await self._without_devices(pod, name, beside, going)
            if pod.pod_affinity.required_terms or pod.pod_anti_affinity.required_terms:
                others = [*staying, *members[:index], *members[index + 1 :]]
                if key := self._broken_affinity(pod, name, others):
                    refused |= self._like(name, key)
            if key := self._broken_spread(pod, name, chain(staying, members[:index])):
                refused |= self._like(name, key) - {it for _, it in members[:index]} | {name}
        return refusals

    async def _without_devices(
        self, pod: FullPod, name: str, beside: Sequence[FullPod], going: Collection[str]
    ) -> set[str]:
        """If the node cannot meet the pod's resource claims: it, and those that never could."""
        if not pod.spec.resource_claims or not (claims := await self._reader.device_claims()):
            return set()

        def traits(node: str) -> NodeTraits:
            return NodeTraits(name=node, labels=self._view.labels(node))

        others = (it.claimant for it in beside)
        if not claims.objection(pod.claimant, traits(name), others, going.__contains__):
            return set()
        lacking = {name}
        for node in list(self._view.node_names):
            await asyncio.sleep(0)
            if claims.objection(pod.claimant, traits(node), has_left=lambda _: True):
                lacking.add(node)
        return lacking

    async def _related(self, members: Sequence[Sited]) -> list[Sited]:
        """The bound pods that the members' affinity or spread may be about."""
        namespaces = set[str]()
        for pod, _ in members:
            terms = *pod.pod_affinity.required_terms, *pod.pod_anti_affinity.required_terms
            if terms or pod.spreads("DoNotSchedule"):
                namespaces.add(pod.metadata.namespace)
            namespaces.update(it for term in terms for it in term.namespaces or ())
        pods = [pod for it in sorted(namespaces) for pod in await self._reader.pods_in(it)]
        return [(pod, pod.spec.node_name) for pod in pods if pod.spec.node_name]

    def _like(self, name: str, key: str) -> set[str]:
        """The nodes that have the same value of a label."""
        value = self._view.labels(name).get(key)
        return {it for it in self._view.node_names if self._view.labels(it).get(key) == value}

    def _broken_affinity(self, pod: FullPod, name: str, others: Sequence[Sited]) -> str | None:
        """The topology key of a term that rules the node out."""

        def near(key: str) -> Iterable[FullPod]:
            value, labels = self._view.labels(name).get(key), self._view.labels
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
        constraints, labels = pod.spread_constraints("DoNotSchedule"), self._view.labels
        others = list(before) if constraints else []
        for spread in constraints:
            key, suitable = spread.topology_key, self._view.suitable(pod.node_rules)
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


def _fits_beside(pod: FullPod, node: Node, others: Sequence[FullPod]) -> bool:
    return not (node_objection(pod, node, others) or clash_objection(pod, node, others))
