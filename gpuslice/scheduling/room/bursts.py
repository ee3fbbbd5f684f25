"""Make room as if no pod were over its request, and then evict those whose bursts are in the way.

So no pod is ever a victim for the sake of a burst. A pod that goes for its burst frees only that:
its request is left for its replacement, which therefore need displace nobody.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator

from msgspec.structs import replace

from gpuslice.domain.reasons import Reason
from gpuslice.domain.steps import Steps
from gpuslice.scheduling.gangs.planner import Task
from gpuslice.scheduling.plan import Blocked, Facts, Plan, Protection, Remedy, Victim
from gpuslice.scheduling.promise import Promise, State
from gpuslice.scheduling.room.relocator import replacement_of
from gpuslice.scheduling.room.search import find_room, lift_own_room
from gpuslice.scheduling.room.sparing import have_room
from gpuslice.scheduling.state.books import Books
from gpuslice.scheduling.state.ledger import Ledger
from gpuslice.scheduling.teams.team import Total

# With no other victim, the cheapest burst is tried first, and then this many times as many.
_WIDENING = 4
_MAX_SEARCHES = 16


def is_bursting(ledger: Ledger, uid: str) -> bool:
    """Only its own node's Device can say so."""
    promise = ledger.in_state(State.BOUND).get(uid)
    return promise is not None and uid in ledger.bursts.get(promise.node, ())


def find_room_among_bursts(
    fork: Books, task: Task, remedy: Remedy, facts: Facts, now: float
) -> Steps[Plan | Blocked]:
    candidates, protected = _candidates(fork, task, facts)
    only_bursts = remedy is Remedy.END_BURST
    count = 1 if only_bursts else len(candidates)
    for _ in range(_MAX_SEARCHES if candidates or not only_bursts else 0):
        lifted, trial = candidates[:count], fork.fork()
        yield from _lift(trial.ledger, lifted)
        outcome = yield from find_room(trial, task, remedy, facts, now)
        if isinstance(outcome, Blocked):
            if count >= len(candidates):
                return Blocked({**outcome.protected, **protected})
            count *= _WIDENING
            continue
        yield
        if not _replacements_fit(fork, outcome):
            # Only the claimant may displace a burst, so lift only those on its cards.
            own, kept = _cards(outcome.placements.values()), _cards(outcome.destinations.values())
            cards = {it: _cards([fork.ledger.in_state(State.BOUND)[it]]) for it in candidates}
            candidates = [it for it in candidates if cards[it] & own and not cards[it] & kept]
            continue
        plan = _with_bursts(fork.fork(), outcome, lifted)
        if (extra := _over_a_budget(plan, facts)) is None:
            return plan if plan.victims or not only_bursts else Blocked(protected)
        candidates.remove(extra)
        protected[extra] = Protection.BUDGET
    return Blocked(protected)


def _candidates(books: Books, task: Task, facts: Facts) -> tuple[list[str], dict[str, Protection]]:
    """The lowest priority comes first, and then the newest."""
    ledger, budgets = books.ledger, facts.budgets
    bound, own_gang = ledger.in_state(State.BOUND), books.roster.gang_of(task.pods[0].uid)
    suitable = {
        node for it in {pod.spec.rules for pod in task.pods} for node in books.nodes.suitable(it)
    }
    uids, protected = [], {}
    for uid in (it for node in suitable & ledger.bursts.keys() for it in ledger.bursts[node]):
        is_sibling = own_gang is not None and books.roster.gang_of(uid) is own_gang
        if is_sibling or uid in ledger.leaving or not is_bursting(ledger, uid):
            continue
        if (known := facts.nodes.get(bound[uid].node)) and uid in known.must_stay:
            protected[uid] = Protection.NEEDED
        elif uid in budgets.of and budgets.allowed.get(budgets.of[uid], 0) < 1:
            protected[uid] = Protection.BUDGET
        else:
            uids.append(uid)
    return sorted({*uids}, key=lambda it: (bound[it].priority, -bound[it].serial)), protected


def _lift(ledger: Ledger, uids: Collection[str]) -> Steps[None]:
    bound, going = ledger.in_state(State.BOUND), set(uids)
    states = [ledger.placer.node(it) for it in {bound[uid].node for uid in uids}]
    for node in states:
        yield
        ledger.set_inventory(node.name, node.inventory and node.inventory.without_excess_of(going))
    yield from ledger.refreshing()


def _cards(promises: Iterable[Promise]) -> set[tuple[str, str]]:
    return {(it.node, card) for it in promises for card, _ in it.footprint.shares}


def _replacements_fit(books: Books, plan: Plan) -> bool:
    """With every burst in its place."""
    with books.ledger.what_if():
        for uid, kept in plan.destinations.items():
            books.ledger.put(replacement_of(uid), kept)
        return have_room(books, plan.destinations.values(), ())


def _with_bursts(books: Books, plan: Plan, lifted: list[str]) -> Plan:
    ledger = books.ledger
    assert plan.claimant
    lift_own_room(books, plan.claimant.uid)
    for uid in (*plan.displaced, *plan.awaited, *(it.uid for it in plan.victims)):
        ledger.drop(uid)
    for uid, promise in plan.placements.items():
        ledger.put(uid, promise)
    bound = ledger.in_state(State.BOUND)
    needed = list(_in_the_way(ledger, plan, [it for it in lifted if it in bound]))
    victims = [Victim(it, bound[it], Reason.BURST, books.teams.name_of(bound[it])) for it in needed]
    for uid in needed:
        ledger.drop(uid)
    teams = {it.uid: books.teams.of(it.promise) for it in plan.victims}
    floors = {
        uid: {unit: min(n, team.used(Total.STAYING, unit)) for unit, n in amounts.items()}
        for uid, amounts in plan.floors.items()
        if (team := teams[uid])
    }
    return replace(plan, victims=(*plan.victims, *victims), floors=floors)


def _in_the_way(ledger: Ledger, plan: Plan, lifted: list[str]) -> Iterator[str]:
    """Each burst is put back if it can be, the dearest first."""
    used = _cards(plan.placements.values())
    free, bursts = Counter[tuple[str, str]](), {uid: Counter[tuple[str, str]]() for uid in lifted}
    for node in map(ledger.placer.node, {name for name, _ in used}):
        for index, gpu in enumerate(node.gpus):
            if (card := (node.name, gpu.uuid)) in used:
                free[card] = node.free(index).memory_bytes
                for it in (it for it in gpu.over_grant if it.pod_uid in bursts):
                    bursts[it.pod_uid][card] += it.excess_bytes
                    free[card] += it.excess_bytes
    for uid in reversed(lifted):
        if all(size <= free[card] for card, size in bursts[uid].items()):
            free.subtract(bursts[uid])
        else:
            yield uid


def _over_a_budget(plan: Plan, facts: Facts) -> str | None:
    """A burst that must stay, since the plan takes more of its budget than that allows."""
    of, allowed = facts.budgets.of, facts.budgets.allowed
    draws = Counter(of[it.uid] for it in plan.victims if it.uid in of)
    bursts = (it.uid for it in plan.victims if it.reason is Reason.BURST and it.uid in of)
    return next((it for it in bursts if draws[of[it]] > allowed.get(of[it], 0)), None)
