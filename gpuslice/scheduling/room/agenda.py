"""For whom room is sought, one at a time, and by which remedies."""

from collections import deque
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence, Set
from math import inf

from gpuslice.domain.gang import Wait
from gpuslice.domain.placement import SearchBudget
from gpuslice.scheduling.actions import MakeRoom
from gpuslice.scheduling.gangs.gangs import Gangs
from gpuslice.scheduling.gangs.moved import slices_kept_for
from gpuslice.scheduling.gangs.planner import lead_of
from gpuslice.scheduling.patience import RESERVATION_SECONDS, RETRY_SECONDS
from gpuslice.scheduling.placing.waitlist import MAX_DECLINED, Waitlist
from gpuslice.scheduling.plan import Blocked, Protection, Remedy
from gpuslice.scheduling.pods import PendingPod, Rank
from gpuslice.scheduling.promise import State
from gpuslice.scheduling.room.moves import Moves
from gpuslice.scheduling.room.reservations import Reservations
from gpuslice.scheduling.state.books import Books
from gpuslice.scheduling.state.roster import Gang, Shortfall
from gpuslice.scheduling.teams.claims import givers, size_and_age
from gpuslice.scheduling.teams.order import waiting_order
from gpuslice.scheduling.teams.owed import Owed
from gpuslice.scheduling.teams.team import Team

SCAN_SECONDS = 0.5
# The next scan comes this soon after the last, once a new pod is short of room.
_SOONEST_SCAN_SECONDS = 0.1
# kube-scheduler's own proposals, if any, follow its filter call within this time.
PROPOSAL_SECONDS = 0.5
# A search for moves looks at every pod. One that keeps failing comes ever more rarely, up to this.
LONGEST_REST_SECONDS = 300.0
_LOOKS_FOR_GIVERS = 32
_SHORT_OF_ROOM = Wait.ROOM, Wait.TEAM_MAX, Wait.FAILED_TURN

# Whether some team could give cards back for this team's pod.
_Look = Callable[[Team, PendingPod, float], bool]


class Agenda:
    def __init__(
        self,
        books: Books,
        waitlist: Waitlist,
        gangs: Gangs,
        moves: Moves,
        reservations: Reservations,
    ) -> None:
        self._books = books
        self._ledger = books.ledger
        self._patience = books.patience
        self._waitlist = waitlist
        self._turns = gangs.turns
        self._moves = moves
        self._reservations = reservations
        self._owed = Owed(books)
        self._scan_at = self._scanned_at = 0.0
        # The kind that is being searched for, and when it is next if that fails.
        self._in_hand: tuple[Hashable, float] | None = None
        # By gang, or by all that a single pod has in common with its replicas.
        self._due_at: dict[Hashable, float] = {}
        self._kind_of_lead: dict[PendingPod, Hashable] = {}
        self._a_gang_has_reserved = False
        # The leads that spare long work, and until when no reclaim is tried for them again.
        self._spares_until: dict[PendingPod, float] = {}
        # What is left of the last scan.
        self._line: deque[PendingPod] = deque()
        self._looks = SearchBudget(0)

    def vouched(self, pod: PendingPod, nodes: Mapping[str, frozenset[str]], now: float) -> None:
        """kube-scheduler has said where it would take the pod. New word is worth a new search."""
        if pod.reopened or nodes != pod.vouched:
            self._due_at.pop(self._kind_of_lead.get(pod), None)
            self._scan_at = min(self._scan_at, max(now, pod.awaits_proposals_until))
        pod.vouched = nodes

    def pod_is_short(self) -> None:
        self._scan_at = min(self._scan_at, self._scanned_at + _SOONEST_SCAN_SECONDS)

    def take_due(self, now: float) -> list[MakeRoom]:
        if self._in_hand is not None:
            return []
        if now >= self._scan_at:
            self._scan(now)
        kinds, owed = self._kind_of_lead, self._owed.teams() if self._line else set()
        while self._line:
            pod = self._line.popleft()
            is_ready = self._is_due(pod, now) and now >= pod.awaits_proposals_until
            if is_ready and (remedies := self._due(pod, now, owed, self._look_for_givers)):
                lead = self._next_to_reserve(pod, now) if Remedy.RESERVE in remedies else pod
                remedies = remedies if lead is pod else self.remedies(lead, now)
                self._in_hand = kinds[lead], self._next_search(lead, remedies, now)
                self._due_at[kinds[lead]] = inf
                return [MakeRoom(lead.spec)]
        return []

    def done(self, now: float, *, helped: bool) -> None:
        """A search that has found nothing has changed nothing, so the line goes on."""
        if self._in_hand and self._in_hand[0] in self._due_at:
            kind, due_at = self._in_hand
            self._due_at[kind] = now if helped else due_at
        self._in_hand, self._scan_at = None, now if helped else self._scan_at

    def reconsider(self) -> None:
        """Something has changed that may allow what was not allowed."""
        self._due_at.clear()
        self._spares_until.clear()

    def blocked(self, pod: PendingPod, blocked: Blocked, now: float) -> None:
        """Of a reclaim. One that may wait for hours is searched for ever more rarely."""
        reasons = set(blocked.protected.values())
        if Protection.WORK in reasons and Protection.BUDGET not in reasons:
            self._spares_until[pod] = now + min(now - pod.waits_since, LONGEST_REST_SECONDS)

    def remedies(self, pod: PendingPod, now: float) -> list[Remedy]:
        """Those that are worth a search, in the order in which to try them."""
        return self._remedies(pod, now, self._owed.teams(), self._has_givers)

    def _due(self, pod: PendingPod, now: float, owed: Set[Team], look: _Look) -> list[Remedy]:
        """The same for a scan, which leaves alone a pod that spares long work."""
        return self._remedies(pod, now, owed, look, rests=now < self._spares_until.get(pod, now))

    def _remedies(
        self, pod: PendingPod, now: float, owed: Set[Team], look: _Look, *, rests: bool = False
    ) -> list[Remedy]:
        books, patience, gang = self._books, self._patience, self._books.roster.gang_of(pod.uid)
        if books.fitter.without_team(pod) or pod.spec.marks.spare_core:
            return []
        remedies, may_evict = list[Remedy](), now >= (gang or pod).evicts_after
        has_claim = not pod.spec.marks.goes_last
        is_on_offer = books.offers.opportunists or (has_claim and books.offers.any_idle)
        if is_on_offer and may_evict and (gang or pod.demand.containers):
            remedies.append(Remedy.TAKE_UNUSED)
        if pod.spec.may_preempt and may_evict and has_claim:
            remedies += self._evictions(pod, now, owed, look, rests=rests)
        is_in_line = gang or (pod.demand.containers and pod in self._waitlist)
        lacks_room = has_claim and is_in_line and not pod.reopened
        if lacks_room and self._ledger.bursts and pod.spec.may_preempt and may_evict:
            remedies.insert(0, Remedy.END_BURST)
        waited = _since((gang or pod).short_since, now) if lacks_room else 0.0
        may_move = self._moves.allowance and books.replicas.any_consent and may_evict
        if waited >= (patience.move_after or inf) and may_move and now >= pod.moves_after:
            remedies.append(Remedy.MOVE)
        may_release = gang and gang.part_bound_since is not None and patience.release_after
        if gang and may_release and (gang.topology_key or self.is_stuck(gang, now)):
            remedies.append(Remedy.RELEASE)
        if waited >= (patience.reserve_after or inf) and self._reservations.may_reserve(pod):
            remedies.append(Remedy.RESERVE)
        return remedies

    def is_stuck(self, gang: Gang, now: float) -> bool:
        return _since(gang.part_bound_since, now) >= (self._patience.release_after or inf)

    def _scan(self, now: float) -> None:
        self._scanned_at, self._scan_at = now, now + SCAN_SECONDS
        self._looks = SearchBudget(_LOOKS_FOR_GIVERS)
        self._note_reservation()
        owed = self._owed.teams() if self._books.pods else set()
        leads = self._leads(now, owed)
        self._kind_of_lead = {pod: kind for kind, pod in leads.items()}
        self._due_at = {kind: self._due_at.get(kind, now) for kind in leads}
        self._spares_until = {it: at for it, at in self._spares_until.items() if now < at}
        due = [pod for kind, pod in leads.items() if self._due_at[kind] <= now]
        self._line = deque()
        # Most scans find nobody to help, and need not work out the order.
        if any(self._due(pod, now, owed, self._may_look) for pod in due):
            self._line.extend(waiting_order(self._books, sorted(due, key=lambda it: it.rank)))

    def _is_due(self, pod: PendingPod, now: float) -> bool:
        waits = self._books.pods.get(pod.uid) is pod
        return waits and self._due_at.get(self._kind_of_lead[pod], inf) <= now

    def _evictions(
        self, pod: PendingPod, now: float, owed: Set[Team], look: _Look, *, rests: bool
    ) -> list[Remedy]:
        books, gang = self._books, self._books.roster.gang_of(pod.uid)
        team, outranks = books.teams.of(pod.spec), self._ledger.any_pod_below(pod.spec.priority)
        remedies = [Remedy.PREEMPT] * bool(outranks and (pod.vouched or team or gang))
        if rests or not (team and pod.demand.takes_cards):
            return remedies
        if team in owed and books.fitter.is_inside_min(self._needed(pod)):
            return [Remedy.RECLAIM, *remedies]
        # Its team's lower priorities may have to go too, for it to be inside.
        remedies += [Remedy.RECLAIM] * (outranks and team in owed)
        return remedies + [Remedy.REBALANCE] * look(team, pod, now)

    def _needed(self, pod: PendingPod) -> Sequence[PendingPod]:
        gang = self._books.roster.gang_of(pod.uid)
        short = self._books.roster.shortfall(gang) if gang else None
        return short.needed if isinstance(short, Shortfall) else [pod]

    def _overdue(self, pod: PendingPod, now: float) -> float:
        return now - pod.waits_since - (self._patience.rebalance_after or inf)

    def _may_look(self, team: Team, pod: PendingPod, now: float) -> bool:
        return now >= pod.givers_after and self._overdue(pod, now) >= 0 and not self._looks.spent

    def _look_for_givers(self, team: Team, pod: PendingPod, now: float) -> bool:
        """A scan has only so many looks, and comes back to a pod ever more rarely."""
        if not self._may_look(team, pod, now):
            return False
        self._looks.steps -= 1
        rest = max(self._overdue(pod, now), RETRY_SECONDS)
        pod.givers_after = now + min(rest, LONGEST_REST_SECONDS)
        return self._has_givers(team, pod, now)

    def _has_givers(self, team: Team, pod: PendingPod, now: float) -> bool:
        if self._overdue(pod, now) < 0:
            return False
        cards, since = size_and_age(self._books, self._needed(pod), now)
        return bool(cards) and any(givers(self._books, team, cards, since, now))

    def _note_reservation(self) -> None:
        """When the gangs' one reservation comes free, each of them is asked."""
        gangs = self._books.roster.waiting
        had, self._a_gang_has_reserved = self._a_gang_has_reserved, any(it.reserved for it in gangs)
        for gang in gangs if had and not self._a_gang_has_reserved else ():
            self._due_at.pop(gang, None)

    def _next_to_reserve(self, pod: PendingPod, now: float) -> PendingPod:
        """A gang whose reservation has run out gives way to the one that has waited longest."""
        books = self._books
        if not pod.spec.membership:
            return pod
        since = {
            it: gang.short_since
            for it in self._kind_of_lead
            if self._is_due(it, now)
            if (gang := books.roster.gang_of(it.uid)) and gang.short_since is not None
            if it.spec.priority >= pod.spec.priority or books.teams.are_rivals(pod.spec, it.spec)
        }
        has_had_one = pod in since and since[pod] > pod.waits_since + RESERVATION_SECONDS
        return min(since, key=since.__getitem__) if has_had_one else pod

    def _next_search(self, pod: PendingPod, remedies: list[Remedy], now: float) -> float:
        """After as long as help has been due, but not past the time for the next kind of help."""
        patience, gang = self._patience, self._books.roster.gang_of(pod.uid)
        waited = _since((gang or pod).short_since, now)
        stages = [it for it in (patience.move_after, patience.reserve_after) if it]
        stages += [patience.rebalance_after] * self._rebalances
        ahead = [it - waited for it in stages if it > waited]
        if gang and gang.part_bound_since is not None:
            left = patience.release_after - (now - gang.part_bound_since)
            ahead.append(left if left > 0 else RETRY_SECONDS)
        rest = min(waited - min(stages, default=0.0), LONGEST_REST_SECONDS)
        rest = 0.0 if any(it.preempts for it in remedies) else rest
        # Long enough for all the others to have their turn first.
        return now + min([max(rest, RETRY_SECONDS, SCAN_SECONDS * len(self._due_at)), *ahead])

    @property
    def _rebalances(self) -> bool:
        return bool(self._books.teams and self._patience.rebalance_after)

    def _leads(self, now: float, owed: Set[Team]) -> dict[Hashable, PendingPod]:
        """The first in line of each kind."""
        leads: dict[Hashable, PendingPod] = dict(self._gang_leads())
        patience, lowest = self._patience, self._ledger.lowest_priority
        starved_since = now - min(patience.move_after or inf, patience.reserve_after or inf)
        if self._rebalances:
            starved_since = max(starved_since, now - patience.rebalance_after)
        teams, offers = self._books.teams, self._books.offers
        any_on_offer = offers.any_idle or bool(offers.opportunists)
        # By likeness: the rank of a lead that nothing has helped. Most pods stand behind one.
        plain, nominated = dict[int, Rank](), self._ledger.in_state(State.NOMINATED)
        for uid, pod in self._books.pods.items():
            is_behind = pod.likeness in plain and plain[pod.likeness] < pod.rank
            is_plain = not (pod.vouched or uid in nominated or now < pod.moves_after)
            if (is_behind and is_plain) or pod.spec.membership:
                continue
            spec, since = pod.spec, pod.short_since
            if not (pod.crowded or pod.vouched or pod in self._waitlist):
                continue
            is_due = (since is not None and since <= starved_since) or (
                spec.may_preempt
                and (
                    spec.priority > lowest
                    or self._ledger.bursts
                    or (owed and teams.of(spec) in owed)
                )
            )
            is_due = (is_due or any_on_offer) and not spec.marks.spare_core
            if is_due and len(pod.declined) < MAX_DECLINED:
                # Those that have been helped must not stand in the way of the next.
                helped = uid in nominated, now < pod.moves_after, bool(pod.vouched)
                kind = pod.known_likeness(), teams.any_user_max and teams.payer_of(spec), helped
                if kind not in leads or pod.rank < leads[kind].rank:
                    has_room = self._ledger.has_room(pod.uid) and not pod.reopened
                    if not (has_room or self._waitlist.is_searching(pod)):
                        leads[kind] = pod
                        if is_plain and not teams.any_user_max:
                            plain[pod.likeness] = pod.rank
        return leads

    def _gang_leads(self) -> Iterator[tuple[Gang, PendingPod]]:
        for gang in self._books.roster.waiting:
            short_of_room = gang.holdup and gang.holdup.wait in _SHORT_OF_ROOM
            has_hope = gang in self._turns.active or (gang.nominees and not gang.reserved)
            has_hope = has_hope or slices_kept_for(self._books, gang)
            if (short_of_room or gang.part_bound_since is not None) and not has_hope:
                yield gang, lead_of(gang.unbound.values())


def _since(then: float | None, now: float) -> float:
    return 0.0 if then is None else now - then
