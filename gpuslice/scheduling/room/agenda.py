"""For whom room is sought, one at a time, and by which remedies."""

from collections import deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from math import inf

from gpuslice.domain.placement import SearchBudget
from gpuslice.scheduling.actions import MakeRoom
from gpuslice.scheduling.gangs.gangs import Gangs
from gpuslice.scheduling.patience import RESERVATION_SECONDS, RETRY_SECONDS
from gpuslice.scheduling.placing.waitlist import Waitlist
from gpuslice.scheduling.plan import Blocked, Protection, Remedy
from gpuslice.scheduling.pods import BY_RANK, PendingPod
from gpuslice.scheduling.room.leads import Leads, Scene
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
        self._leads = Leads(books, waitlist, gangs.turns)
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
        # Whether each lead is inside its min, at this version of the books and their pods.
        self._version: tuple[int, ...] = ()
        self._inside_min: dict[PendingPod, bool] = {}

    def vouched(self, pod: PendingPod, nodes: Mapping[str, frozenset[str]], now: float) -> None:
        """kube-scheduler has said where it would take the pod. New word is worth a new search."""
        if pod.reopened or nodes != pod.vouched:
            self._due_at.pop(self._kind_of_lead.get(pod), None)
            self._scan_at = min(self._scan_at, max(now, pod.awaits_proposals_until))
        pod.vouched = nodes
        self._leads.outdate()

    def pod_is_short(self) -> None:
        self._scan_at = min(self._scan_at, self._scanned_at + _SOONEST_SCAN_SECONDS)

    def take_due(self, now: float) -> list[MakeRoom]:
        if self._in_hand is not None:
            return []
        if now >= self._scan_at:
            self._scan(now)
        if not self._line:
            return []
        kinds, scene = self._kind_of_lead, self._scene(now)
        while self._line:
            pod = self._line.popleft()
            is_ready = self._is_due(pod, now) and now >= pod.awaits_proposals_until
            if is_ready and (remedies := self._due(pod, scene, self._look_for_givers)):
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
        return self._remedies(pod, self._scene(now), self._has_givers)

    def _scene(self, now: float) -> Scene:
        books = self._books
        if self._version != (version := (*books.version, books.pods_version)):
            self._version, self._inside_min = version, {}
            self._leads.outdate()
        may_move = bool(self._moves.allowance and books.replicas.any_consent)
        lowest = self._ledger.lowest_priority
        return Scene(now, self._owed.teams(), lowest, books.offers.any_idle, may_move)

    def _due(self, pod: PendingPod, scene: Scene, look: _Look) -> list[Remedy]:
        """The same for a scan, which leaves alone a pod that spares long work."""
        return self._remedies(pod, scene, look, rests=scene.now < self._spares_until.get(pod, -inf))

    def _remedies(
        self, pod: PendingPod, scene: Scene, look: _Look, *, rests: bool = False
    ) -> list[Remedy]:
        books, patience, gang = self._books, self._patience, self._books.roster.gang_of(pod.uid)
        spec, now = pod.spec, scene.now
        if spec.marks.spare_core or books.fitter.without_team(pod):
            return []
        remedies: list[Remedy] = []
        may_evict, has_claim = now >= (gang or pod).evicts_after, not spec.marks.goes_last
        is_on_offer = books.offers.opportunists or (has_claim and scene.any_idle)
        if is_on_offer and may_evict and (gang or spec.demand.containers):
            remedies.append(Remedy.TAKE_UNUSED)
        if spec.may_preempt and may_evict and has_claim:
            remedies += self._evictions(pod, gang, scene, look, rests=rests)
        is_in_line = gang or (spec.demand.containers and pod in self._waitlist)
        lacks_room = has_claim and is_in_line and not pod.reopened
        if lacks_room and self._ledger.bursts and spec.may_preempt and may_evict:
            remedies.insert(0, Remedy.END_BURST)
        waited = _since((gang or pod).short_since, now) if lacks_room else 0.0
        may_move = scene.may_move and may_evict and now >= pod.moves_after
        if may_move and waited >= (patience.move_after or inf):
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
        scene = self._scene(now) if self._books.pods else None
        leads = self._leads.find(scene) if scene else {}
        self._kind_of_lead = {pod: kind for kind, pod in leads.items()}
        self._due_at = {kind: self._due_at.get(kind, now) for kind in leads}
        self._spares_until = {it: at for it, at in self._spares_until.items() if now < at}
        due = [pod for kind, pod in leads.items() if self._due_at[kind] <= now]
        self._line = deque()
        # Most scans find nobody to help, and need not work out the order.
        if scene and any(self._due(pod, scene, self._may_look) for pod in due):
            self._line.extend(waiting_order(self._books, sorted(due, key=BY_RANK)))

    def _is_due(self, pod: PendingPod, now: float) -> bool:
        waits = self._books.pods.get(pod.uid) is pod
        return waits and self._due_at.get(self._kind_of_lead[pod], inf) <= now

    def _evictions(
        self, pod: PendingPod, gang: Gang | None, scene: Scene, look: _Look, *, rests: bool
    ) -> list[Remedy]:
        team, outranks = self._books.teams.of(pod.spec), scene.lowest_priority < pod.spec.priority
        remedies = [Remedy.PREEMPT] * bool(outranks and (pod.vouched or team or gang))
        if rests or not (team and pod.spec.demand.takes_cards):
            return remedies
        if team in scene.owed and self._is_inside_min(pod):
            return [Remedy.RECLAIM, *remedies]
        # Its team's lower priorities may have to go too, for it to be inside.
        remedies += [Remedy.RECLAIM] * (outranks and team in scene.owed)
        return remedies + [Remedy.REBALANCE] * look(team, pod, scene.now)

    def _is_inside_min(self, pod: PendingPod) -> bool:
        if pod not in self._inside_min:
            self._inside_min[pod] = self._books.fitter.is_inside_min(self._needed(pod))
        return self._inside_min[pod]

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
        stages += [patience.rebalance_after] * self._books.rebalances
        ahead = [it - waited for it in stages if it > waited]
        if gang and gang.part_bound_since is not None:
            left = patience.release_after - (now - gang.part_bound_since)
            ahead.append(left if left > 0 else RETRY_SECONDS)
        rest = min(waited - min(stages, default=0.0), LONGEST_REST_SECONDS)
        rest = 0.0 if any(it.preempts for it in remedies) else rest
        # Long enough for all the others to have their turn first.
        return now + min([max(rest, RETRY_SECONDS, SCAN_SECONDS * len(self._due_at)), *ahead])


def _since(then: float | None, now: float) -> float:
    return 0.0 if then is None else now - then
