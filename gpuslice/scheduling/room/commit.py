"""Check a plan against the live books, and keep its room while its pods leave."""

from collections import Counter
from collections.abc import Collection, Mapping

from msgspec.structs import replace

from gpuslice.domain.reasons import Reason
from gpuslice.scheduling.gangs.gangs import Gangs
from gpuslice.scheduling.gangs.turns import IN_VAIN_SECONDS
from gpuslice.scheduling.patience import EVICTION_SECONDS, RESERVATION_SECONDS
from gpuslice.scheduling.placing.backoff import Backoff
from gpuslice.scheduling.placing.waitlist import NOMINATION_SECONDS, Waitlist
from gpuslice.scheduling.plan import Facts, Plan, Remedy, Victim
from gpuslice.scheduling.pods import PendingPod
from gpuslice.scheduling.promise import Promise, State
from gpuslice.scheduling.room.bursts import is_bursting
from gpuslice.scheduling.room.moves import Moves
from gpuslice.scheduling.room.obstacles import obstructs
from gpuslice.scheduling.room.relocator import Relocator, replacement_of
from gpuslice.scheduling.room.reservations import Reservations
from gpuslice.scheduling.room.rules import is_idle, protection, why_not_moved
from gpuslice.scheduling.room.search import lift_own_room
from gpuslice.scheduling.room.sparing import have_room
from gpuslice.scheduling.state.books import Books
from gpuslice.scheduling.teams.claims import note_giving_back
from gpuslice.scheduling.teams.team import Total

_EVICTIONS_A_SECOND = 10
_UNGUARDED_PLANS = 3


def still_holds(books: Books, plan: Plan, now: float) -> bool:
    ledger, teams, bound = books.ledger, books.teams, books.ledger.in_state(State.BOUND)
    going = [it for it in plan.victims if it.uid in bound and it.uid not in ledger.leaving]
    # A move is made for a replacement, and a pod that has ended by itself may have none.
    if plan.destinations and len(going) < len(plan.victims):
        return False
    # Only the member goes for its burst, as after a crash.
    ruled = [it for it in going if it.reason is not Reason.BURST]
    if not (all(_may_go(books, plan, it, now) for it in going) and _keeps_gangs(books, ruled)):
        return False
    with ledger.what_if():
        if plan.claimant and plan.placements:
            lift_own_room(books, plan.claimant.uid)
        for uid, kept in plan.destinations.items():
            ledger.put(replacement_of(uid), kept)
        if not have_room(books, plan.destinations.values(), ()):
            return False
        displaced = [it for it in plan.displaced if not _is_under_way(ledger.get(it))]
        for uid in (*displaced, *plan.awaited, *(it.uid for it in plan.victims)):
            ledger.drop(uid)
        if any(map(ledger.get, plan.placements)):
            return False
        for uid, promise in plan.placements.items():
            ledger.put(uid, promise)
        members, confined = plan.placements.values(), plan.remedy is Remedy.RECLAIM
        limits = teams.drawn_on(members, confined=confined)
        limits |= teams.drawn_on(plan.destinations.values())
        floors = ((teams.of(it.promise), plan.floors.get(it.uid, {})) for it in plan.victims)
        return have_room(books, members, limits) and all(
            team.used(Total.STAYING, unit) >= least
            for team, amounts in floors
            for unit, least in amounts.items()
            if team
        )


def _is_under_way(promise: Promise | None) -> bool:
    return promise is not None and promise.state not in (State.NOMINATED, State.VACATED)


def _may_go(books: Books, plan: Plan, victim: Victim, now: float) -> bool:
    uid, promise = victim.uid, books.ledger.in_state(State.BOUND)[victim.uid]
    if victim.reason is Reason.BURST:
        return is_bursting(books.ledger, uid)
    if victim.destination:
        asked = uid in plan.requests and books.replicas.requests.get(uid) == plan.requests[uid]
        return Relocator(books).is_replaceable(uid) and not why_not_moved(
            books, uid, now, asked=asked
        )
    if victim.reason is Reason.IDLE and not is_idle(books, uid, promise, now):
        return False
    if victim.reason is Reason.DISPLACED and not promise.marks.spare_core:
        return False
    # The search has judged a label that the pod had then.
    borrowed = victim.reason.takes_back and victim.promise.marks.protected
    return not protection(books, uid, promise, now, borrowed=borrowed)


def _keeps_gangs(books: Books, going: Collection[Victim]) -> bool:
    """Each gang keeps its minimum, or only the members that are protected. A move takes all."""
    roster, uids = books.roster, {it.uid for it in going}
    moved = {it.uid for it in going if it.destination}
    for gang in filter(None, {roster.gang_of(uid) for uid in uids}):
        placed = roster.placed(gang)
        if moved & placed.keys():
            if any(it.footprint.shares for uid, it in placed.items() if uid not in moved):
                return False
            continue
        losses = Counter(gang.members[uid].name for uid in uids & placed.keys())
        ends = all(uid in uids or books.teams.protects(it) for uid, it in placed.items())
        if not (ends or losses <= roster.beyond_minimum(gang, placed)):
            return False
    return True


class Commits:
    def __init__(
        self,
        books: Books,
        waitlist: Waitlist,
        gangs: Gangs,
        moves: Moves,
        reservations: Reservations,
        backoff: Backoff,
    ) -> None:
        self._books = books
        self._ledger = books.ledger
        self._pods = books.pods
        self._waitlist = waitlist
        self._gangs = gangs
        self._moves = moves
        self._reservations = reservations
        self._backoff = backoff

    def commit(self, plan: Plan, now: float, facts: Facts) -> None:
        """Of a plan that still holds."""
        ledger, deadline = (
            self._ledger,
            now + EVICTION_SECONDS + len(plan.victims) / _EVICTIONS_A_SECOND,
        )
        for uid in plan.displaced:
            if nomination := ledger.in_state(State.NOMINATED).get(uid):
                self._note_loss(nomination)
                self._reservations.end(uid)
                self._waitlist.withdraw(self._pods[uid], now)
            elif uid in ledger.in_state(State.VACATED):
                ledger.drop(uid)
        for victim in plan.victims:
            if victim.destination:
                self._moves.begin(victim, victim.destination, deadline, asked=bool(plan.requests))
            elif victim.reason is Reason.OVER_GRANT:
                self._backoff.evicting(victim.uid, victim.promise, now)
            else:
                self._note_loss(victim.promise)
            if ledger.get(victim.uid) and victim.uid not in ledger.leaving:
                self._set_leaving(victim.uid, deadline)
        self._books.claimants.update(plan.placements if plan.victims else ())
        if plan.remedy is Remedy.REBALANCE and plan.claimant:
            note_giving_back(self._books, plan.claimant, now)
        for uid in plan.placements if plan.destinations else ():
            self._pods[uid].moves_after = now + IN_VAIN_SECONDS
        if plan.placements and not all(it.promise.footprint.shares for it in plan.victims):
            self._note_unguarded([self._pods[uid] for uid in plan.placements], now)
        if plan.remedy is Remedy.RESERVE:
            self._reserve(plan.placements, now)
        elif plan.placements:
            uids = (*plan.awaited, *(it.uid for it in plan.victims))
            places = self._closing(plan.placements, facts)
            self.nominate(places, frozenset(filter(ledger.get, uids)), deadline, now)

    def nominate(
        self, places: Mapping[str, Promise], victims: frozenset[str], deadline: float, now: float
    ) -> None:
        """For a pod, or for members of one gang."""
        nominations = {
            uid: replace(it, state=State.NOMINATED, preempted=True) for uid, it in places.items()
        }
        first = self._pods[next(iter(places))]
        if gang := self._books.roster.gang_of(first.uid):
            self._gangs.kept.drop_nominations(gang)
            gang.nominees, gang.has_evicted, gang.rests_until, gang.planned_at = (
                nominations,
                True,
                now,
                -1,
            )
            gang.declined -= {it.node for it in places.values()}
        else:
            self._reservations.end(first.uid)
            first.declined.discard(places[first.uid].node)
        for uid, nomination in nominations.items():
            self._ledger.put(uid, nomination)
        # The first stands for all: a gang drops its other nominations when one has gone.
        deadline = deadline if victims else now + NOMINATION_SECONDS
        self._ledger.amend(first.uid, victims=victims, deadline=deadline)
        if not gang:
            first.directed |= bool(first.spec.nominated_node)
            if not victims or first.directed or first.vouched.get(places[first.uid].node):
                self._waitlist.wake(first, now)

    def failed(self, plan: Plan, evicted: Collection[str]) -> None:
        """An eviction was refused."""
        for victim in plan.victims:
            if victim.uid not in evicted:
                self._moves.cancel(victim.uid)
                self._reprieve(victim.uid)
        for uid in self._pods.keys() & plan.placements if not evicted else ():
            self._pods[uid].moves_after = 0.0
        for uid in filter(self._ledger.in_state(State.NOMINATED).__contains__, plan.placements):
            self._ledger.drop(uid)

    def expire(self, now: float) -> None:
        """A victim that has not begun to terminate in time is staying after all."""
        for uid in list(self._ledger.leaving):
            if not self._ledger.is_on_its_way_out(uid, now):
                self._reprieve(uid)

    def _closing(self, places: Mapping[str, Promise], facts: Facts) -> dict[str, Promise]:
        on_node: dict[str, list[PendingPod]] = {}
        for uid, promise in places.items():
            on_node.setdefault(promise.node, []).append(self._pods[uid])
        known = on_node.keys() & facts.nodes.keys()
        closed = {node for node in known if obstructs(facts.nodes[node], on_node[node])}
        return {uid: replace(it, closes_node=it.node in closed) for uid, it in places.items()}

    def _note_unguarded(self, pods: Collection[PendingPod], now: float) -> None:
        """Nothing keeps the replacement of a pod with no slice from coming straight back."""
        for pod in pods:
            pod.unguarded_plans += 1
            if pod.unguarded_plans >= _UNGUARDED_PLANS:
                (self._books.roster.gang_of(pod.uid) or pod).evicts_after = now + IN_VAIN_SECONDS

    def _note_loss(self, promise: Promise) -> None:
        if promise.marks.workload and not promise.reserved:
            self._books.evicted[promise.marks.workload] = True

    def _reprieve(self, uid: str) -> None:
        if (promise := self._ledger.leaving.get(uid)) and not promise.terminating:
            self._set_leaving(uid, None)
            self._backoff.reprieved(uid, promise)

    def _set_leaving(self, uid: str, by: float | None) -> None:
        self._ledger.amend(uid, leaves_by=by)
        if gang := self._books.roster.gang_of(uid):
            self._gangs.turns.end(gang, "a member of the gang is being evicted")
            self._gangs.kept.evictions_changed(gang)
            gang.planned_at = -1

    def _reserve(self, places: Mapping[str, Promise], now: float) -> None:
        reserved = {
            uid: replace(it, state=State.NOMINATED, preempted=True, reserved=True)
            for uid, it in places.items()
        }
        if gang := self._books.roster.gang_of(next(iter(places))):
            self._gangs.kept.drop_nominations(gang)
            gang.nominees, gang.reserved_until = reserved, now + RESERVATION_SECONDS
        for uid, reservation in reserved.items():
            if gang:
                self._ledger.put(uid, reservation)
            else:
                self._reservations.make(uid, reservation, now)
