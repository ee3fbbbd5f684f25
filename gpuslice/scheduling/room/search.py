"""Find the pods whose leaving lets a whole claim fit, or find that none would.

The search has a fork of the books to itself, and pauses after each pod and node:

1. It takes off the claimant's own room, the room that it outranks, and the pods that are leaving.
2. Its rules judge the pods, and the most promising nodes are priced.
3. The members are placed, and the cheapest node is cleared whenever one finds no room.
4. Every pod that was taken off is put back if it can be, the dearest first.
5. The rules accept the plan, or the search starts again with no pod inside a min as a candidate.
"""

import dataclasses
from collections.abc import Collection, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from gpuslice.domain.demand import ContainerDemand, Role
from gpuslice.domain.duration import readable_duration
from gpuslice.domain.placement import SearchBudget
from gpuslice.domain.reasons import Reason
from gpuslice.domain.request import GpuRequest
from gpuslice.domain.steps import Steps, batches
from gpuslice.domain.team_quota import Amounts
from gpuslice.domain.victims import Harm, harm_of
from gpuslice.scheduling.gangs.kept import KeptRoom
from gpuslice.scheduling.gangs.planner import GangPlanner, Task, lead_of, shapes_of
from gpuslice.scheduling.plan import Blocked, Facts, Plan, Remedy, Victim
from gpuslice.scheduling.promise import Promise, State
from gpuslice.scheduling.room.case import Case
from gpuslice.scheduling.room.obstacles import Obstacles
from gpuslice.scheduling.room.pricing import Evictions, Prices
from gpuslice.scheduling.room.relocations import Relocations
from gpuslice.scheduling.room.relocator import replacement_of
from gpuslice.scheduling.room.rules import rules_for
from gpuslice.scheduling.room.sparing import Sparing
from gpuslice.scheduling.room.victims import Victims
from gpuslice.scheduling.state.books import Books
from gpuslice.scheduling.teams.claims import size_and_age
from gpuslice.scheduling.teams.team import Charge, Total

MAX_DOMAINS_TRIED = 64
MAX_DOMAINS_COMPARED = 8
# What one trial may spend on pricing nodes again, and for each member besides.
_TRIAL_STEPS, _STEPS_PER_MEMBER = 1_500, 60
# And on finding room for the pods that are moved.
_MOVE_STEPS, _MOVE_STEPS_PER_MEMBER = 4_000, 2_000
_PODS_PER_STEP = 5_000


class _Found(NamedTuple):
    harm: Harm
    plan: Plan


def find_room(
    fork: Books, task: Task, remedy: Remedy, facts: Facts, now: float
) -> Steps[Plan | Blocked]:
    """The task's barred nodes are those that kube-scheduler has declined."""
    yield
    search = _Search(fork, task, remedy, facts, now)
    yield from search.lift_leaving()
    if remedy.preempts:
        yield from search.lift_outranked()
    outcome = yield from search.run()
    # A move or a reservation takes another's reserved room only if nothing else will do.
    if (
        isinstance(outcome, Blocked)
        and not remedy.preempts
        and (yield from search.lift_outranked())
    ):
        outcome = yield from search.run()
    if isinstance(outcome, Blocked) and search.was_overruled:
        search.case.strict = True
        outcome = yield from search.run()
    return outcome


def lift_own_room(books: Books, uid: str) -> None:
    if gang := books.roster.gang_of(uid):
        KeptRoom(books).lift(gang)
    elif uid in books.ledger.in_state(State.NOMINATED):
        books.ledger.drop(uid)


class _Search:
    def __init__(self, books: Books, task: Task, remedy: Remedy, facts: Facts, now: float) -> None:
        self._books, self._ledger, self._remedy = books, books.ledger, remedy
        self._confined = remedy is Remedy.RECLAIM
        self._pods = {it.uid: dataclasses.replace(it, confined=self._confined) for it in task.pods}
        cards, since = size_and_age(books, task.pods[: task.least], now)
        self.case = Case(books, lead_of(self._pods.values()), facts, now, cards, since)
        self.was_overruled = False
        self._rules = rules_for(remedy, books)
        self._obstacles = obstacles = Obstacles(books, facts)
        self._planner = GangPlanner(books)
        self._gang = books.roster.gang_of(self.case.lead.uid)
        lift_own_room(books, self.case.lead.uid)
        barred = {it for it in task.barred if not obstacles.explains(it, task.pods[: task.least])}
        barred |= facts.barred | (
            books.nodes.names - facts.nodes.keys() if facts.known_only else set()
        )
        if remedy is Remedy.RESERVE:  # It lies on top of others, and would crowd out kept room.
            barred.update(promise.node for _, promise in books.ledger.kept())
        self._task = dataclasses.replace(
            task, pods=[*self._pods.values()], barred=barred, is_clear=obstacles.is_clear
        )
        self._leaving: dict[str, Promise] = {}
        self._behind: dict[str, Promise] = {}

    def lift_leaving(self) -> Steps[None]:
        ledger, case = self._ledger, self.case
        gone = {uid for it in case.facts.nodes.values() for uid in it.gone}
        going = [uid for uid in ledger.leaving if ledger.is_on_its_way_out(uid, case.now)]
        kept = KeptRoom(self._books).spoken_for(self._gang)
        going = [uid for uid in going if uid not in kept or self._outranks(ledger.leaving[uid])]
        for uid in (*going, *gone):
            yield
            if promise := ledger.get(uid):
                self._leaving[uid] = promise
                ledger.drop(uid)
        yield from ledger.refreshing()

    def lift_outranked(self) -> Steps[bool]:
        ledger = self._ledger
        kept = {**ledger.in_state(State.NOMINATED), **KeptRoom(self._books).of_restarts()}
        for uid, nomination in kept.items():
            yield
            if self._outranks(nomination):
                self._behind[uid] = nomination
        for uid in self._behind:
            yield
            ledger.drop(uid)
        yield from ledger.refreshing()
        return bool(self._behind)

    def run(self) -> Steps[Plan | Blocked]:
        if self._remedy is Remedy.MOVE and not self._has_compute_in_all():
            return Blocked()
        for rule in self._rules:
            yield from rule.prepare(self.case)
        self._victims = victims = Victims(self.case, self._rules, self._obstacles)
        if self._remedy in (Remedy.RECLAIM, Remedy.REBALANCE):
            yield from victims.prepare()
        self._prices = Prices(self._books, self._remedy, victims, self._obstacles)
        ranked, self._teammates = yield from self._prospects()
        found: list[_Found] = []
        for domain, nodes in (yield from self._domains(ranked))[:MAX_DOMAINS_TRIED]:
            yield from self._prices.first_pass(shapes_of(self._task), nodes)
            with self._ledger.what_if() as trial:
                found += filter(None, [(yield from self._try(domain, nodes))])
                yield from self._ledger.undoing(trial)
            yield from self._ledger.refreshing()
            if len(found) == MAX_DOMAINS_COMPARED:
                break
        if found:
            return min(found, key=lambda it: it.harm).plan
        nodes_of_use = {
            it for pod in self._task.pods[:8] for it in self._planner.allowed(self._task, pod)
        }
        bound = self._ledger.in_state(State.BOUND)
        protected = victims.protected.items()
        return Blocked({uid: why for uid, why in protected if bound[uid].node in nodes_of_use})

    def _outranks(self, nomination: Promise) -> bool:
        books, lead = self._books, self.case.lead
        if lead.spec.marks.goes_last or nomination.marks.spare_core:
            return bool(nomination.marks.spare_core) and self._remedy.preempts
        rivals = books.teams.are_rivals(lead.spec, nomination)
        below = nomination.priority < lead.spec.priority and not rivals
        if not self._remedy.preempts:
            return nomination.reserved and below
        if self._confined and rivals:
            team, gpus = books.teams.of(nomination), books.teams.gpus_of(nomination.footprint)
            borrows = team is not None and bool(gpus) and team.fullness(Total.CLAIMED, gpus) > 1
            return nomination.reserved or borrows
        return below or (self._confined and nomination.reserved)

    def _has_compute_in_all(self) -> bool:
        """Moves make no room, they only gather it. On a full cluster this spares most searches."""
        totals = self._ledger.placer.totals().by_model.values()
        free = sum(it.core_percent - it.granted_core_percent for it in totals)
        return self._task.least_compute <= free

    def _prospects(self) -> Steps[tuple[list[str], list[str]]]:
        """The nodes that may have victims, and the victims under its limits: the best first."""
        team, bound = self.case.team, self._ledger.in_state(State.BOUND)
        # Under a max that is above its team, the pods of other teams take room too.
        bounds = [it for it in team.line if it.quota.max or it.quota.user_max] if team else []
        kin = (bounds[-1].subtree() if bounds else [team]) if team and team.has_quota else ()
        own: dict[str, Charge] = {}
        for each in kin:
            own |= each.charges
            yield
        if self._remedy.preempts:
            uids = yield from self._victims.cheapest_first(self._pods_of_use(own))
            ranked, teammates = dict[str, None](), list[str]()
            for some in batches(uids, _PODS_PER_STEP):
                yield
                ranked |= dict.fromkeys(bound[uid].node for uid in some)
                teammates += filter(own.__contains__, some)
            return list(ranked), teammates
        # Where priority does not decide, the emptiest nodes are looked at first.
        tenth = ContainerDemand("", Role.APP, GpuRequest(memory_ratio=10))
        probe = replace(self.case.lead.demand, containers=(tenth,), cpu_millis=0, ram_bytes=0)
        nodes = list(self._books.nodes.names)
        tenths = self._ledger.placer.copies(probe, nodes) if nodes else []
        emptiest = sorted(zip((-it for it in tenths), nodes, strict=True))
        waits = self._remedy is Remedy.RESERVE and self._gang
        teammates = yield from self._victims.cheapest_first(list(own) if waits else [])
        return [node for _, node in emptiest], teammates

    def _pods_of_use(self, teammates: Collection[str]) -> list[str]:
        if (only := self._task.only.get(self.case.lead.uid)) is None:
            return list(self._ledger.in_state(State.BOUND))
        there = (uid for node in only for uid in self._ledger.promises_on(node))
        return list(dict.fromkeys((*there, *teammates)))

    def _domains(self, ranked: Sequence[str]) -> Steps[list[tuple[Collection[str], list[str]]]]:
        """Each with its nodes that may have victims. The one with the best such node is first."""
        domains = yield from self._planner.domains(self._task, SearchBudget())
        only = self._task.only.get(self.case.lead.uid, self._books.nodes.names)
        places = {
            it: at for at, it in enumerate(ranked) if it in only and it not in self._task.barred
        }
        lifted = {it.node for it in (*self._leaving.values(), *self._behind.values())}
        some = [
            (domain, nodes)
            for domain, room in domains
            if (nodes := sorted(places.keys() & domain, key=places.__getitem__))
            or room >= self._task.least
            or not lifted.isdisjoint(domain)
            or self._teammates
        ]
        return sorted(some, key=lambda it: [places[node] for node in it[1][:1]])

    def _try(self, domain: Collection[str], nodes: Sequence[str]) -> Steps[_Found | None]:
        task, ledger, evictions = self._task, self._ledger, self._evictions(nodes)
        seating = yield from self._planner.fill(
            task, shapes_of(task), domain, SearchBudget(), evictions.make_room
        )
        if not seating.complete:
            return None
        yield
        members = {pod.uid: ledger.in_state(State.HELD)[pod.uid] for pod in seating.nodes}
        limits = self._books.teams.drawn_on(members.values(), confined=self._confined)
        sparing = Sparing(self._books, self._obstacles, self._pods, members, limits)
        needed = yield from sparing.victims(evictions.taken, self._victims)
        awaited, displaced = (
            (yield from sparing.each(self._leaving)),
            (yield from sparing.each(self._behind)),
        )
        gone = {uid: it for _, pods in needed for uid, it in pods.items()}
        going = {uid: it for uid, it in gone.items() if it.state is State.BOUND}
        for uid in members:
            ledger.amend(uid, state=State.BOUND, started=self.case.now)
        offered = Reason.IDLE, Reason.DISPLACED
        taken = {
            uid: it for uid, it in going.items() if self._victims.reason_of(uid) not in offered
        }
        for rule in self._rules:
            if not (yield from rule.accepts(self.case, taken)):
                self.was_overruled = True
                return None
        yield
        victims = tuple(filter(None, map(self._victim, going, going.values())))
        plan = Plan(
            remedy=self._remedy,
            claimant=self.case.lead.spec,
            gang=str(self._gang or ""),
            team=self._books.teams.name_of(self.case.lead.spec),
            placements=members,
            victims=victims,
            awaited=awaited | ({} if victims else going),
            displaced=(*displaced, *(gone.keys() - going.keys())),
            floors=self._floors(victims),
        )
        return _Found(harm_of(candidate for candidate, _ in needed), plan)

    def _evictions(self, nodes: Sequence[str]) -> Evictions:
        means, members = (self._books, self._prices, self._victims), self._task.least
        budget = SearchBudget(_TRIAL_STEPS + _STEPS_PER_MEMBER * members)
        if self._remedy is not Remedy.MOVE:
            return Evictions(*means, nodes, self._teammates, budget)
        budget.steps += _MOVE_STEPS + _MOVE_STEPS_PER_MEMBER * members
        priced = {
            node
            for shape in shapes_of(self._task)
            for node, it in self._prices.known(shape[0]).items()
            if it
        }
        return Relocations(
            *means,
            [it for it in nodes if it in priced],
            self._leaving | self._behind,
            budget,
            self.case.now,
        )

    def _victim(self, uid: str, promise: Promise) -> Victim | None:
        reason, kept = self._victims.reason_of(uid), self._ledger.get(replacement_of(uid))
        team = self._books.teams.name_of(promise)
        idle = reason is Reason.IDLE and self._books.offers.idle_seconds(
            uid, promise, self.case.now
        )
        detail = f"(it did no GPU compute for {readable_duration(idle)})" if idle else ""
        return Victim(uid, promise, reason, team, kept, detail) if reason else None

    def _floors(self, victims: Sequence[Victim]) -> dict[str, Amounts]:
        """Each other team keeps its min, or what this plan leaves it if that is less."""
        teams = {self._books.teams.of(it.promise): it.uid for it in victims if not it.destination}
        return {
            uid: {it: min(n, team.used(Total.STAYING, it)) for it, n in team.quota.min.items()}
            for team, uid in teams.items()
            if team and team is not self.case.team
        }
