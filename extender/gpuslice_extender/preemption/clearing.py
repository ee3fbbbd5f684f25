"""Search for a clearance with what only the API server knows, such as budgets and volumes."""

import asyncio
import time
from collections.abc import Generator, Mapping
from dataclasses import dataclass

from gpuslice.kube.api import Api
from gpuslice.kube.fit.budgets import Budget, budget_of
from gpuslice.kube.fit.inspection import Inspector
from gpuslice.kube.fit.replacements import unfit_moves
from gpuslice.kube.full_pod import FullPod
from gpuslice.kube.informer import list_all
from gpuslice.kube.resources import DISRUPTION_BUDGETS
from gpuslice.scheduling.room.search import Clearance, Search
from gpuslice.scheduling.room.victims import Budgets, Right
from gpuslice.scheduling.scheduler import Scheduler
from gpuslice_extender.preemption.evictor import pods_in

# Each round rules out the nodes that the one before found unfit.
MAX_ROUNDS = 8


@dataclass(frozen=True)
class Found:
    search: Search
    clearance: Clearance
    # By UID: the members and the victims, among others.
    pods: Mapping[str, FullPod]
    budgets: Budgets
    # How many of the victims are other teams' borrowers.
    reclaims: int


async def find_clearance(
    api: Api, scheduler: Scheduler, uid: str, right: Right, imagined: Mapping[str, FullPod] = {}
) -> Found | None:
    """`imagined` has, by UID, any members that exist only in the scheduler."""
    budgets, barred, inspector = None, frozenset[str](), Inspector(api, scheduler)
    for _ in range(MAX_ROUNDS):
        search = scheduler.agenda.search(uid, right, budgets or Budgets(), barred)
        if search is None or (clearance := await _result_of(search.run())) is None:
            return None
        if budgets is None and right is not Right.RESERVE:
            # Only now, as most searches find nothing even with no budget in their way.
            budgets = await read_budgets(api)
            if not budgets.of.keys().isdisjoint(clearance.victims):
                continue
        involved = *clearance.members.values(), *clearance.victims.values()
        pods = {**await pods_in(api, (it.namespace for it in involved)), **imagined}
        # Only pods that really wait may cost others their lives, so take no caller's word for it.
        if not all(it in pods and _waits(pods[it]) for it in clearance.members):
            return None
        if not (refused := await inspector.refused_nodes(clearance, pods, pods.values())):
            if await _bar_unfit_moves(api, scheduler, clearance, pods):
                continue
            ours, victims = clearance.lead.spec.namespace, clearance.victims.values()
            reclaims = sum(scheduler.teams.are_rivals(ours, it.namespace) for it in victims)
            return Found(search, clearance, pods, budgets or Budgets(), reclaims)
        if refused <= barred:
            break
        barred |= refused
    return None


async def _bar_unfit_moves(
    api: Api, scheduler: Scheduler, clearance: Clearance, pods: Mapping[str, FullPod]
) -> bool:
    """Whether there were any. The next search then keeps clear of them."""
    destinations = {uid: it.node for uid, it in clearance.replacements.items()}
    members = [(pods[uid], it.node) for uid, it in clearance.members.items()]
    unfit = await unfit_moves(api, scheduler, destinations, pods, members) if destinations else {}
    for uid, each in unfit.items():
        scheduler.replicas.bar(uid, each.nodes, time.monotonic())
    return bool(unfit)


async def _result_of(search: Generator[None, None, Clearance | None]) -> Clearance | None:
    while True:
        try:
            next(search)
        except StopIteration as stop:
            clearance: Clearance | None = stop.value
            return clearance
        await asyncio.sleep(0)


async def read_budgets(api: Api) -> Budgets:
    budgets = await list_all(api, DISRUPTION_BUDGETS, Budget)
    pods = await pods_in(api, (budget.metadata.namespace for budget in budgets))
    return Budgets(
        of={uid: key for uid, pod in pods.items() if (key := budget_of(pod, budgets))},
        allowed={budget.metadata.key: budget.allowance for budget in budgets},
    )


def _waits(pod: FullPod) -> bool:
    return not (pod.spec.node_name or pod.metadata.deletion_timestamp)
