"""Find the node on which an urgent pod does the least harm.

The ledger alone gives each node a lower bound. Labels, budgets and other resources are then read
from the API server, for the most promising nodes only.
"""

import asyncio
import random
import time
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial

from gpuslice.domain.victims import Allowances, Candidate, Eviction, Harm
from gpuslice.kube.api import Api
from gpuslice.kube.fit.budgets import Budget, budget_of
from gpuslice.kube.fit.needs import TargetNode, needs_of
from gpuslice.kube.fit.survey import Surveyor
from gpuslice.kube.fit.totals import requests_of
from gpuslice.kube.full_pod import FullPod
from gpuslice.kube.informer import list_all
from gpuslice.kube.objects import Metadata
from gpuslice.kube.resources import DISRUPTION_BUDGETS
from gpuslice.scheduling.pods import PendingPod
from gpuslice.scheduling.scheduler import Scheduler
from gpuslice.scheduling.state.promise import Promise, State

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
        self._scheduler = scheduler
        self._preemption = scheduler.preemption
        self._surveyor = Surveyor(api, scheduler)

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
        plan = await self._best_of(bounds, pending, pod, nodes)
        if plan is None:
            self._preemption.retry_later(pending.uid, time.monotonic())
        return plan

    async def _best_of(
        self,
        bounds: Mapping[str, Harm],
        pending: PendingPod,
        pod: FullPod,
        nodes: Mapping[str, Collection[str]],
    ) -> PreemptionPlan | None:
        budgets = await list_all(self._api, DISRUPTION_BUDGETS, Budget)
        around = await self._surveyor.surroundings(pending, pod)
        deadline = time.monotonic() + READING_SECONDS
        least: Harm | None = None
        plan_best: Callable[[], PreemptionPlan | None] | None = None
        for node in sorted(bounds, key=bounds.__getitem__):
            if least and least <= bounds[node]:
                break
            ahead = self._preemption.ahead_of(pending, node)
            were_bound = {uid for uid, promise in ahead.items() if promise.state is State.BOUND}
            if target := await self._surveyor.target(pending, pod, node, around):
                plan_here = partial(
                    self._on, target, were_bound, pending, pod, nodes[node], budgets
                )
                if (plan := plan_here()) and (least is None or plan.eviction.harm < least):
                    least, plan_best = plan.eviction.harm, plan_here
            if time.monotonic() > deadline:
                break
        # Once more, as another pod may have taken room there while we read the other nodes.
        return plan_best() if plan_best else None

    def _on(
        self,
        target: TargetNode,
        were_bound: set[str],
        pending: PendingPod,
        pod: FullPod,
        proposed: Collection[str],
        budgets: list[Budget],
    ) -> PreemptionPlan | None:
        """`were_bound` are the pods that the ledger had on the node before the target was read."""
        name, listed = target.node.metadata.name, {it.metadata.uid: it for it in target.bound}
        promises, leaving = self._preemption.ahead_of(pending, name), self._preemption.leaving(name)
        # Our watch has yet to tell that they are gone.
        gone = promises.keys() & were_bound - listed.keys()
        unlisted = promises.keys() - listed - gone - {it.metadata.uid for it in target.arriving}
        needs = needs_of(
            pod, target, proposed, [self._requests(it, promises[it]) for it in unlisted]
        )
        in_gangs = set(filter(self._scheduler.gangs.roster.is_indivisible, promises))
        if needs is None or not needs.must_go <= promises.keys() - in_gangs:
            return None
        candidates = [
            Candidate(
                uid=uid,
                priority=other.spec.priority,
                shares=promises[uid].footprint.shares,
                requests=requests_of(other),
                draws={key: 1} if (key := budget_of(other, budgets)) else {},
                leaving=bool(other.metadata.deletion_timestamp) or uid in leaving,
                required=uid in needs.must_go,
            )
            for uid, other in listed.items()
            if uid in needs.may_go - in_gangs and uid in promises
        ] + [
            Candidate(uid=uid, priority=it.priority, shares=it.footprint.shares, leaving=True)
            for uid, it in promises.items()
            if uid in gone
        ]
        allowances: Allowances = {budget.metadata.key: budget.allowance for budget in budgets}
        eviction = self._preemption.choose(pending, name, candidates, needs.shortfall, allowances)
        if eviction is None:
            return None
        victims = sorted(eviction.victims, key=lambda victim: -victim.priority)
        return PreemptionPlan(name, eviction, tuple(listed[it.uid].metadata for it in victims))

    def _requests(self, uid: str, promise: Promise) -> Counter[str]:
        """As much as we know of a pod that came after the target was read."""
        footprint, pod = promise.footprint, self._scheduler.pods.get(uid)
        host = Counter(cpu=footprint.cpu_millis, memory=footprint.ram_bytes * 1000, pods=1000)
        return host | Counter(pod.spec.requests if pod else ())
