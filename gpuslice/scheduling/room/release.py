"""Evict the bound members of a gang that cannot be made whole where it is.

Two gangs that are each part-bound could else wait for each other's cards for ever.
"""

from collections import Counter

from gpuslice.domain.placement import SearchBudget
from gpuslice.domain.reasons import Reason
from gpuslice.domain.steps import Steps
from gpuslice.scheduling.gangs.planner import GangPlanner, Task, shapes_of
from gpuslice.scheduling.plan import Blocked, Facts, Plan, Protection, Remedy, Victim
from gpuslice.scheduling.pods import PendingPod, UnboundPod
from gpuslice.scheduling.room.rules import protection
from gpuslice.scheduling.room.search import lift_own_room
from gpuslice.scheduling.state.books import Books
from gpuslice.scheduling.state.roster import Shortfall


def find_release(
    fork: Books, short: Shortfall, facts: Facts, now: float, *, is_due: bool
) -> Steps[Plan | Blocked]:
    """Before it is due, only a gang that would fit whole in another domain of its topology goes."""
    if not short.may_be_released:
        return Blocked()
    lead, budgets = short.waiting[0].spec, facts.budgets
    protected = {
        uid: why for uid, it in short.placed.items() if (why := protection(fork, uid, it, now))
    }
    for key, count in Counter(filter(None, map(budgets.of.get, short.placed))).items():
        if count > budgets.allowed.get(key, 0):
            uids = (uid for uid in short.placed if budgets.of.get(uid) == key)
            protected |= dict.fromkeys(uids, Protection.BUDGET)
    if protected or not (is_due or (yield from _fits_elsewhere(fork, short))):
        return Blocked(protected)
    team = fork.teams.name_of(lead)
    return Plan(
        remedy=Remedy.RELEASE,
        claimant=lead,
        gang=str(short.gang),
        team=team,
        victims=tuple(Victim(uid, it, Reason.RELEASED, team) for uid, it in short.placed.items()),
        detail=""
        if is_due
        else f"so that it can start afresh on another {short.gang.topology_key}",
    )


def _fits_elsewhere(fork: Books, short: Shortfall) -> Steps[bool]:
    gang, replicas, pods = short.gang, fork.replicas.bound, [*short.waiting]
    for uid, promise in short.placed.items():
        if promise.footprint.shares and uid not in replicas:
            return False  # Nothing would make it again.
        if replica := replicas.get(uid):
            spec = UnboundPod(
                uid=uid,
                demand=replica.demand,
                rules=replica.rules,
                namespace=promise.namespace,
                membership=gang.members[uid],
            )
            pods.append(PendingPod(spec, (0, 0, 0)))
    bound = Counter(gang.members[uid].name for uid in short.placed if uid in replicas)
    key, planner = gang.topology_key, GangPlanner(fork)
    values = {fork.nodes.labels(it.node).get(key) for it in short.placed.values()}
    here = {node for node in fork.nodes.names if fork.nodes.labels(node).get(key) in values}
    task = Task(pods=pods, needs=short.needs + bound, topology_key=key, barred=here | gang.declined)
    lift_own_room(fork, short.waiting[0].uid)
    for uid in short.placed:
        yield
        fork.ledger.drop(uid)
    for domain, room in (yield from planner.domains(task, SearchBudget()))[:1]:
        filling = planner.fill(task, shapes_of(task), domain, SearchBudget())
        return room >= task.least and (yield from filling).complete
    return False
