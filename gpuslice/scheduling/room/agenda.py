"""For whom a clearance is sought, one at a time, and the keeping of the room that it makes."""

from collections.abc import Collection, Hashable, Iterator
from math import inf

from msgspec.structs import replace

from gpuslice.domain.gang import Wait
from gpuslice.scheduling.actions import Clear
from gpuslice.scheduling.gangs.gangs import Gangs
from gpuslice.scheduling.gangs.planner import Task
from gpuslice.scheduling.placing.waitlist import MAX_DECLINED, Waitlist
from gpuslice.scheduling.pods import PendingPod
from gpuslice.scheduling.preemption import EVICTION_SECONDS, RETRY_SECONDS
from gpuslice.scheduling.room.moves import Moves
from gpuslice.scheduling.room.reservations import RESERVATION_SECONDS, Reservations
from gpuslice.scheduling.room.search import Clearance, Search, lead_of
from gpuslice.scheduling.room.victims import MOVES, Budgets, Right
from gpuslice.scheduling.state.books import Books
from gpuslice.scheduling.state.promise import State
from gpuslice.scheduling.state.roster import Gang, Shortfall
from gpuslice.scheduling.teams.usage import Team

SCAN_SECONDS = 0.5
# A pod of no team evicts single pods if it can. This is how long that has to come about.
SINGLES_FIRST_SECONDS = 3.0
# A gang that has evicted, and is still waiting, evicts nobody else for this long after a bad turn.
# Nor is anybody else moved for that long, for a gang or a pod.
IN_VAIN_SECONDS = 600.0
# A search for moves looks at every pod. One that keeps failing comes ever more rarely, up to this.
LONGEST_REST_SECONDS = 300.0


class Agenda:
    def __init__(
        self,
        books: Books,
        waitlist: Waitlist,
        gangs: Gangs,
        moves: Moves,
        reservations: Reservations,
    ) -> None:
        self._moves = moves
        self._reservations = reservations
        self._ledger = books.ledger
        self._books = books
        self._teams = books.teams
        self._fitter = books.fitter
        self._waitlist = waitlist
        self._gangs = gangs
        self._pods = books.pods
        self._scan_at = 0.0
        # The lowest priority of a running gang, at the last scan.
        self._lowest_in_a_gang = -inf
        self._in_hand: Hashable = None
        self._rest = 0.0
        # By gang, or by all that a single pod has in common with its replicas.
        self._due_at: dict[Hashable, float] = {}

    def take_due(self, now: float) -> list[Clear]:
        if self._in_hand is not None or now < self._scan_at:
            return []
        self._scan_at = now + SCAN_SECONDS
        leads, due_at = self._leads(now), {}
        for kind, pod in leads.items():
            in_a_team = pod.spec.membership or self._teams.of(pod.spec.namespace)
            due_at[kind] = self._due_at.get(kind, now + (0 if in_a_team else SINGLES_FIRST_SECONDS))
        self._due_at = due_at
        due = {pod: kind for kind, pod in leads.items() if due_at[kind] <= now}
        by_rank = sorted(due, key=lambda pod: pod.rank)
        owed = self._owed() if due else set()
        for pod in self._teams.in_turn(by_rank, self._ledger.placer.kinds() if due else ()):
            if rights := self.rights(pod, now, owed):
                self._in_hand = due[pod]
                self._rest = 0.0 if any(it.preempts for it in rights) else self._backoff(pod, now)
                return [Clear(pod.spec)]
        return []

    def done(self, now: float, *, cleared: bool) -> None:
        # Long enough for all the others to have their turn first.
        rest = max(RETRY_SECONDS, SCAN_SECONDS * len(self._due_at), self._rest)
        self._due_at[self._in_hand] = now + (0 if cleared else rest)
        self._in_hand, self._scan_at = None, now

    def reconsider(self) -> None:
        """Something has changed that may allow what was not allowed."""
        self._due_at.clear()

    def rights(self, pod: PendingPod, now: float, owed: set[Team] | None = None) -> list[Right]:
        """Those that are worth a search, in the order in which to try them."""
        gang, rights = self._gangs.roster.gang_of(pod.uid), []
        resting = gang and gang.failed_turns and now < gang.evicts_after
        if pod.spec.may_preempt and not resting and (gang or self._evicts_by_clearance(pod)):
            team = self._teams.of(pod.spec.namespace)
            if team in (self._owed() if owed is None else owed) and self._fitter.guaranteed(pod):
                rights.append(Right.RECLAIM)
            if self._ledger.any_pod_below(pod.spec.priority):
                rights.append(Right.PRIORITY)
        waited, patience = self._waited(pod, now), self._gangs.patience
        may_move = self._moves.allowance and self._books.replicas.any_consent and not resting
        if waited >= (patience.move_after or inf) and may_move and now >= pod.moves_after:
            rights.append(Right.MOVE)
        if waited >= (patience.reserve_after or inf) and self._reservations.may_reserve(pod):
            rights.append(Right.RESERVE)
        return rights

    def search(
        self, uid: str, right: Right, budgets: Budgets, barred: frozenset[str] = frozenset()
    ) -> Search | None:
        """None if the pod no longer waits for room."""
        pod, gang = self._pods.get(uid), self._gangs.roster.gang_of(uid)
        if gang:
            short = self._gangs.roster.shortfall(gang)
            if not isinstance(short, Shortfall) or short.absent or not short.waiting:
                return None
            if gang in self._gangs.turns.active or (gang.nominees and not gang.reserved):
                return None
            task = Task.of(short, barred=barred | gang.declined, most=1)
        elif pod and not self._ledger.has_room(uid):
            barred |= self._reservations.ruled_out(pod) if right is Right.RESERVE else set()
            task = Task(pods=[pod], barred=barred | pod.declined)
        else:
            return None
        budgets = Budgets(budgets.of, {**budgets.allowed, MOVES: self._moves.allowance})
        return Search(self._books, self._gangs, task, right, budgets)

    def nominate(self, search: Search, clearance: Clearance, now: float) -> bool:
        """Keep the room while its pods leave. False if the cluster has changed too much."""
        lead, ledger = clearance.lead, self._ledger
        if not clearance.members.keys() <= self._pods.keys():
            return False
        current = self.search(lead.uid, clearance.right, Budgets())
        if current is None or not search.still_holds(clearance):
            return False
        reserved, gang = clearance.right is Right.RESERVE, self._gangs.roster.gang_of(lead.uid)
        victims = frozenset(filter(ledger.get, (*clearance.victims, *clearance.awaited)))
        if not victims:
            return False
        for uid in ledger.in_state(State.NOMINATED).keys() & clearance.displaced:
            self._reservations.end(uid)
            self._waitlist.withdraw(self._pods[uid], now)
        for uid, kept in clearance.replacements.items():
            self._moves.begin(uid, kept, now)
        for uid in clearance.members if clearance.replacements else ():
            self._pods[uid].moves_after = now + IN_VAIN_SECONDS
        nominations = {
            uid: replace(promise, state=State.NOMINATED, preempted=True, reserved=reserved)
            for uid, promise in clearance.members.items()
        }
        if gang:
            self._gangs.kept.drop_nominations(gang)
            gang.nominees = nominations
            if reserved:
                gang.reserved_until = now + RESERVATION_SECONDS
            else:
                gang.evicts_after = now + IN_VAIN_SECONDS
        for uid, nomination in nominations.items():
            if reserved and not gang:
                self._reservations.make(uid, nomination, now)
            else:
                ledger.put(uid, nomination)
        if not reserved:
            # The first stands for all: a gang drops its other nominations when one has gone.
            ledger.amend(next(iter(nominations)), victims=victims, deadline=now + EVICTION_SECONDS)
        return True

    def failed(self, clearance: Clearance, evicted: Collection[str] = ()) -> None:
        """An eviction was refused."""
        for uid in clearance.replacements.keys() - evicted:
            self._moves.cancel(uid)
        for uid in self._pods.keys() & clearance.members if not evicted else ():
            self._pods[uid].moves_after = 0.0
        for uid in self._ledger.in_state(State.NOMINATED).keys() & clearance.members:
            self._ledger.drop(uid)

    def _waited(self, pod: PendingPod, now: float) -> float:
        """For how long it, or its gang, has had no room."""
        since = (self._gangs.roster.gang_of(pod.uid) or pod).short_since
        return 0.0 if since is None else now - since

    def _backoff(self, pod: PendingPod, now: float) -> float:
        """As long as help has been due, but not past the time for the next kind of help."""
        waited, patience = self._waited(pod, now), self._gangs.patience
        stages = [it for it in (patience.move_after, patience.reserve_after) if it]
        ahead = [it - waited for it in stages if it > waited]
        return min(waited - min(stages, default=0.0), LONGEST_REST_SECONDS, *ahead)

    def _owed(self) -> set[Team]:
        """The teams that have less than a min, while another borrows."""
        gpus = self._ledger.placer.kinds()
        borrowers = {team for team in self._teams if any(map(team.borrows_on, gpus))}
        return {
            team
            for team in self._teams
            if borrowers - {team} and any(team.surplus(unit) < 0 for unit in team.quota.min)
        }

    def _evicts_by_clearance(self, pod: PendingPod) -> bool:
        """Any other single pod has plain preemption."""
        spec = pod.spec
        return self._teams.has(spec.namespace) or spec.priority > self._lowest_in_a_gang

    def _leads(self, now: float) -> dict[Hashable, PendingPod]:
        """The first in line of each kind."""
        leads: dict[Hashable, PendingPod] = dict(self._gang_leads())
        self._lowest_in_a_gang, patience = self._lowest_gang_priority(), self._gangs.patience
        starved_since = now - min(patience.move_after or inf, patience.reserve_after or inf)
        for pod in self._waitlist:
            spec = pod.spec
            evicts = spec.may_preempt and self._evicts_by_clearance(pod)
            starves = pod.short_since is not None and pod.short_since <= starved_since
            if (starves or evicts) and len(pod.declined) < MAX_DECLINED:
                rules = spec.rules, spec.pod_rules, spec.volume_claims
                # Those that have been helped must not stand in the way of the next.
                helped = bool(self._ledger.get(pod.uid)), now < pod.moves_after
                kind = spec.namespace, spec.priority, spec.demand, rules, helped
                busy = self._ledger.has_room(pod.uid) or self._waitlist.is_searching(pod)
                if not busy and (kind not in leads or pod.rank < leads[kind].rank):
                    leads[kind] = pod
        return leads

    def _gang_leads(self) -> Iterator[tuple[Gang, PendingPod]]:
        for gang in self._gangs.roster.waiting:
            short_of_room = gang.holdup and gang.holdup.wait in (Wait.ROOM, Wait.TEAM_MAX)
            if short_of_room and (gang.reserved or not gang.nominees):
                yield gang, lead_of(gang.unbound.values())

    def _lowest_gang_priority(self) -> float:
        bound = self._ledger.in_state(State.BOUND)
        firsts = (next(filter(bound.__contains__, it.members), "") for it in self._gangs.roster)
        return min((bound[uid].priority for uid in firsts if uid), default=inf)
