"""Find the node on which an urgent pod does the least harm.

The ledger alone gives each node a lower bound. Labels, budgets and other resources are then read
from the API server, for the most promising nodes only.
"""

import asyncio
import random
import time
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import msgspec

from gpuslice.domain.victims import Candidate, Eviction
from gpuslice.kube.api import Api
from gpuslice.kube.full_pod import FullPod
from gpuslice.kube.informer import field_equals, list_all
from gpuslice.kube.node_fit import requests_of, shortfall
from gpuslice.kube.objects import Metadata, Node
from gpuslice.kube.pods import UNFINISHED
from gpuslice.kube.resources import DISRUPTION_BUDGETS, NODES, PODS
from gpuslice.scheduling.pods import PendingPod
from gpuslice.scheduling.scheduler import Scheduler
from gpuslice_extender.preemption.objects import Budget, budget_of, may_clash, must_stay

# kube-scheduler waits for us, so the reading has a deadline.
READING_SECONDS = 3.0


@dataclass(frozen=True)
class PreemptionPlan:
    node: str
    eviction: Eviction
    victims: tuple[Metadata, ...]


class Planner:
    def __init__(self, api: Api, scheduler: Scheduler) -> None:
        self._api = api
        self._ledger = scheduler.ledger
        self._preemption = scheduler.preemption

    async def plan(
        self, pending: PendingPod, pod: FullPod, nodes: Mapping[str, Collection[str]]
    ) -> PreemptionPlan | None:
        """`nodes` maps each node to the victims that kube-scheduler proposes there."""
        bounds = {}
        # Shuffled, so that nodes whose budgets forbid eviction cannot hide the rest for ever.
        for node, harm in self._preemption.least_harm(pending, random.sample([*nodes], len(nodes))):
            if harm:
                bounds[node] = harm
            await asyncio.sleep(0)
        if not bounds:
            return None
        budgets = await list_all(self._api, DISRUPTION_BUDGETS, Budget)
        deadline = time.monotonic() + READING_SECONDS
        best = None
        for node in sorted(bounds, key=bounds.__getitem__):
            if best and best.eviction.harm <= bounds[node]:
                break
            plan = await self._on_node(pending, pod, node, nodes[node], budgets)
            if plan and (best is None or plan.eviction.harm < best.eviction.harm):
                best = plan
            if time.monotonic() > deadline:
                break
        return best

    async def _on_node(
        self,
        pending: PendingPod,
        pod: FullPod,
        name: str,
        proposed: Collection[str],
        budgets: list[Budget],
    ) -> PreemptionPlan | None:
        body = await self._api.find(NODES, name)
        if body is None:
            return None
        selector = f"{field_equals('spec.nodeName', name)},{UNFINISHED}"
        neighbours = await list_all(self._api, PODS, FullPod, field_selector=selector)
        footprints, leaving = self._ledger.footprints_on(name), self._preemption.leaving(name)
        candidates = [
            Candidate(
                uid=uid,
                priority=other.spec.priority,
                shares=footprints[uid].shares,
                requests=requests_of(other),
                budget=budget_of(other, budgets),
                leaving=bool(other.metadata.deletion_timestamp) or uid in leaving,
                required=uid in proposed and may_clash(pod, other),
            )
            for other in neighbours
            if (uid := other.metadata.uid) in footprints
            and other.spec.priority < pod.spec.priority
            and not must_stay(other, pod)
        ]
        ahead = map(Counter[str], self._preemption.requests_ahead(pending, name))
        node = msgspec.json.decode(body, type=Node)
        lacking = shortfall(requests_of(pod), node, [*map(requests_of, neighbours), *ahead])
        allowances = {budget.metadata.key: budget.allowance for budget in budgets}
        eviction = self._preemption.choose(pending, name, candidates, lacking, allowances)
        if eviction is None:
            return None
        by_uid = {other.metadata.uid: other.metadata for other in neighbours}
        victims = sorted(eviction.victims, key=lambda victim: -victim.priority)
        return PreemptionPlan(name, eviction, tuple(by_uid[victim.uid] for victim in victims))
