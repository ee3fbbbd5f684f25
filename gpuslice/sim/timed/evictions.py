"""The extender's part in an eviction: it asks the core for victims, and has their room kept."""

from collections.abc import Mapping, Sequence
from enum import StrEnum
from typing import NamedTuple

from gpuslice.domain.victims import Candidate, Eviction
from gpuslice.scheduling.pods import PendingPod, UnboundPod
from gpuslice.scheduling.room.search import Clearance
from gpuslice.scheduling.room.victims import Budgets, Right
from gpuslice.scheduling.scheduler import Scheduler
from gpuslice.scheduling.state.promise import State


class Reason(StrEnum):
    MOVED = "moved"
    PREEMPTED = "preempted"
    RECLAIMED = "reclaimed"
    RELEASED = "released"


class Cleared(NamedTuple):
    # By UID.
    victims: Mapping[str, Reason] = {}
    reserved: bool = False


def preempt(scheduler: Scheduler, spec: UnboundPod, nodes: Sequence[str], now: float) -> Cleared:
    """For a single pod of no team, on the node where that does the least harm."""
    preemption = scheduler.preemption
    pod, best = scheduler.pods[spec.uid], None
    bounds = {node: harm for node, harm in preemption.least_harm(pod, nodes) if harm}
    for node in sorted(bounds, key=bounds.__getitem__):
        if best and best[1].harm <= bounds[node]:
            break
        eviction = _eviction_on(scheduler, pod, node)
        if eviction and (best is None or eviction.harm < best[1].harm):
            best = node, eviction
    if best and preemption.nominate(pod, *best, now):
        return Cleared({victim.uid: Reason.PREEMPTED for victim in best[1].victims})
    return Cleared()


def clear(scheduler: Scheduler, spec: UnboundPod, now: float) -> Cleared:
    agenda, pod = scheduler.agenda, scheduler.pods.get(spec.uid)
    for right in agenda.rights(pod, now) if pod else ():
        search = agenda.search(spec.uid, right, Budgets())
        if search and (clearance := search.run_to_end()):
            cleared = agenda.nominate(search, clearance, now)
            agenda.done(now, cleared=cleared)
            return _outcome(scheduler, clearance) if cleared else Cleared()
    agenda.done(now, cleared=False)
    return Cleared()


def _eviction_on(scheduler: Scheduler, pod: PendingPod, node: str) -> Eviction | None:
    ahead = scheduler.preemption.ahead_of(pod, node)
    candidates = [
        Candidate(
            uid=uid,
            priority=it.priority,
            shares=it.footprint.shares,
            requests={"cpu": it.footprint.cpu_millis, "memory": it.footprint.ram_bytes},
        )
        for uid, it in ahead.items()
        if it.state is State.BOUND and it.priority < pod.spec.priority
        if not scheduler.gangs.roster.is_indivisible(uid)
    ]
    with scheduler.ledger.what_if():
        for uid in scheduler.ledger.promises_on(node).keys() - ahead.keys():
            scheduler.ledger.drop(uid)
        shortfall = scheduler.ledger.placer.node(node).host_shortfall(pod.demand)
    return scheduler.preemption.choose(pod, node, candidates, shortfall)


def _outcome(scheduler: Scheduler, clearance: Clearance) -> Cleared:
    if clearance.right is Right.RESERVE:
        return Cleared(reserved=True)
    if clearance.right is Right.MOVE:
        return Cleared(dict.fromkeys(clearance.victims, Reason.MOVED))
    ours, are_rivals = clearance.lead.spec.namespace, scheduler.teams.are_rivals
    return Cleared(
        {
            uid: Reason.RECLAIMED if are_rivals(ours, it.namespace) else Reason.PREEMPTED
            for uid, it in clearance.victims.items()
        }
    )
