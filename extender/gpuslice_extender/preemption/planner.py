"""Find the node on which an urgent pod does the least harm.

The ledger alone gives each node a lower bound. Labels, budgets and other resources are then read
from the API server, for the most promising nodes only.
"""

import asyncio
import random
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import msgspec

from gpuslice.domain.demand import Demand
from gpuslice.domain.victims import Candidate, Eviction, choose_victims
from gpuslice.kube.api import Api
from gpuslice.kube.informer import field_equals, list_all
from gpuslice.kube.node_fit import requests_of, shortfall
from gpuslice.kube.objects import Metadata, Node
from gpuslice.kube.pods import UNFINISHED
from gpuslice.kube.resources import DISRUPTION_BUDGETS, NODES, PODS
from gpuslice.scheduling.ledger import Ledger
from gpuslice_extender.preemption.nominations import Nominations
from gpuslice_extender.preemption.objects import Budget, Neighbour, budget_of

# kube-scheduler also stops at 100 candidates. It waits for us, so the reading has a deadline.
MAX_CANDIDATES = 100
READING_SECONDS = 3.0


@dataclass(frozen=True)
class Plan:
    node: str
    eviction: Eviction
    victims: tuple[Metadata, ...]
    # Pods that were on their way out already.
    leaving: frozenset[str]


class Planner:
    def __init__(self, api: Api, ledger: Ledger, nominations: Nominations) -> None:
        self._api = api
        self._ledger = ledger
        self._nominations = nominations

    async def plan(
        self, pod: Neighbour, demand: Demand, nodes: Mapping[str, Collection[str]]
    ) -> Plan | None:
        """`nodes` maps each candidate to the victims that kube-scheduler proposes there."""
        bounds = await self._bounds(pod, demand, list(nodes))
        if not bounds:
            return None
        budgets = await list_all(self._api, DISRUPTION_BUDGETS, Budget)
        deadline = time.monotonic() + READING_SECONDS
        best = None
        for node in sorted(bounds, key=bounds.__getitem__):
            if best and best.eviction.harm <= bounds[node]:
                break
            plan = await self._on_node(pod, demand, node, nodes[node], budgets)
            if plan and (best is None or plan.eviction.harm < best.eviction.harm):
                best = plan
            if time.monotonic() > deadline:
                break
        return best

    async def _bounds(
        self, pod: Neighbour, demand: Demand, nodes: list[str]
    ) -> dict[str, tuple[int, int, int]]:
        # Shuffled, so that nodes whose budgets forbid eviction cannot hide the rest for ever.
        random.shuffle(nodes)
        lowest = {
            node: min(
                (candidate.priority for candidate in self._holders(pod, node)), default=1 << 32
            )
            for node in nodes
        }
        bounds = {}
        for node in sorted(nodes, key=lowest.__getitem__):
            if eviction := self._choose(pod, demand, node, self._holders(pod, node)):
                bounds[node] = eviction.harm
            if len(bounds) == MAX_CANDIDATES:
                break
            await asyncio.sleep(0)
        return bounds

    def _holders(self, pod: Neighbour, node: str) -> list[Candidate]:
        nominations = self._nominations
        return [
            Candidate(
                uid=uid, priority=rank, shares=claim.shares, leaving=nominations.is_leaving(uid)
            )
            for uid, claim in self._ledger.footprints_on(node).items()
            if (rank := nominations.priority_of(uid)) is not None and rank < pod.spec.priority
        ]

    async def _on_node(
        self,
        pod: Neighbour,
        demand: Demand,
        name: str,
        proposed: Collection[str],
        budgets: list[Budget],
    ) -> Plan | None:
        body = await self._api.find(NODES, name)
        if body is None:
            return None
        selector = f"{field_equals('spec.nodeName', name)},{UNFINISHED}"
        neighbours = await list_all(self._api, PODS, Neighbour, field_selector=selector)
        claims = self._ledger.footprints_on(name)
        candidates = [
            Candidate(
                uid=uid,
                priority=other.spec.priority,
                shares=claims[uid].shares,
                requests=requests_of(other),
                budget=budget_of(other, budgets),
                leaving=bool(other.metadata.deletion_timestamp)
                or self._nominations.is_leaving(uid),
                required=uid in proposed and pod.may_clash_with(other),
            )
            for other in neighbours
            if (uid := other.metadata.uid) in claims
            and other.spec.priority < pod.spec.priority
            and not (other.is_static or pod.needs(other))
        ]
        ahead = self._nominations.ahead_of(pod.metadata.uid, pod.spec.priority, name)
        lacking = shortfall(
            requests_of(pod),
            msgspec.json.decode(body, type=Node),
            [*map(requests_of, neighbours), *(nomination.requests for nomination in ahead)],
        )
        allowances = {budget.metadata.key: budget.allowance for budget in budgets}
        eviction = self._choose(pod, demand, name, candidates, lacking, allowances)
        if eviction is None:
            return None
        by_uid = {other.metadata.uid: other.metadata for other in neighbours}
        victims = sorted(eviction.victims, key=lambda victim: -victim.priority)
        leaving = frozenset(candidate.uid for candidate in candidates if candidate.leaving)
        return Plan(name, eviction, tuple(by_uid[victim.uid] for victim in victims), leaving)

    def _choose(
        self,
        pod: Neighbour,
        demand: Demand,
        node: str,
        candidates: list[Candidate],
        lacking: Mapping[str, int] | None = None,
        allowances: Mapping[str, int] | None = None,
    ) -> Eviction | None:
        with self._nominations.lifted_for(pod.metadata.uid, pod.spec.priority):
            placer = self._ledger.placer
            state, card_cost = placer.node(node), placer.card_cost(demand)
        return choose_victims(state, demand, card_cost, candidates, lacking, allowances)
