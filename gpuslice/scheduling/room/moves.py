"""The moves that are under way: each keeps a slice until the replacement exists to take it."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice

from msgspec.structs import replace

from gpuslice.domain.names import MOVE_TO
from gpuslice.domain.placement import SearchBudget
from gpuslice.domain.reasons import Reason
from gpuslice.domain.site import Site, site_of
from gpuslice.scheduling.actions import Evict, RefuseMove
from gpuslice.scheduling.gangs.moved import is_a_gang, sizes_of
from gpuslice.scheduling.patience import REPLACEMENT_SECONDS, RETRY_SECONDS
from gpuslice.scheduling.plan import Plan, Remedy, Victim
from gpuslice.scheduling.pods import PendingPod
from gpuslice.scheduling.promise import Promise, State
from gpuslice.scheduling.room.gang_moves import keep_slices, movers_with, why_gang_stays
from gpuslice.scheduling.room.relocator import Relocator, replacement_of
from gpuslice.scheduling.room.reservations import reservation_on
from gpuslice.scheduling.room.rules import why_not_moved
from gpuslice.scheduling.state.books import Books

# kube-scheduler may have a long queue, and backs a pod off for up to 10 s.
TAKE_UP_SECONDS = 60.0
# Of one plan, and of the requested moves that are under way.
MAX_MOVES_AT_ONCE = 32
# A gang's members are asked one after the other. All must have been, within this time.
ASKING_SECONDS = 60.0
_REQUESTS_PER_TICK = 4
_STEPS_PER_REQUEST = 750


@dataclass
class Departure:
    # Its UID, or what stands for that in a gang.
    controller: str
    volume_claims: tuple[str, ...]
    node: str
    deadline: float


def plan_of(books: Books, destinations: Mapping[str, Promise], detail: str) -> Plan:
    """For moves that no pod waits for."""
    bound = books.ledger.in_state(State.BOUND)
    victims = (
        Victim(uid, bound[uid], Reason.MOVED, books.teams.name_of(bound[uid]), kept)
        for uid, kept in destinations.items()
    )
    return Plan(remedy=Remedy.MOVE, victims=tuple(victims), detail=detail)


class Moves:
    def __init__(self, books: Books) -> None:
        # By the UID of the pod that leaves.
        self.departures: dict[str, Departure] = {}
        self._books = books
        self._ledger = books.ledger
        self._per_hour = books.patience.moves_per_hour
        self._burst = min(self._per_hour, MAX_MOVES_AT_ONCE)
        self._tokens, self._filled_at = float(self._burst), 0.0
        self._retry_at: dict[str, float] = {}
        self._asked_at: dict[str, float] = {}

    @property
    def allowance(self) -> int:
        """How many pods may be moved now for the sake of others."""
        return int(self._tokens)

    def begin(self, victim: Victim, kept: Promise, deadline: float, *, asked: bool) -> None:
        self._tokens -= not asked
        replica = self._books.replicas.bound[victim.uid]
        heir = kept.marks.workload or replica.controller
        departure = Departure(heir, replica.volume_claims, victim.promise.node, deadline)
        self.keep(victim.uid, kept, departure)

    def keep(self, uid: str, kept: Promise, departure: Departure) -> None:
        """Its team is charged for the slice only once the pod has gone."""
        self._ledger.put(replacement_of(uid), replace(kept, charged=not self._ledger.get(uid)))
        self.departures[uid] = departure

    def cancel(self, uid: str) -> None:
        """The pod stays after all, or nothing has replaced it."""
        if self.departures.pop(uid, None):
            self._ledger.drop(replacement_of(uid))

    def hand_over(self, pod: PendingPod, now: float) -> None:
        """Nominate a kept slice to a new pod, if it is the replacement."""
        spec, ledger = pod.spec, self._ledger
        matches = {
            uid: it.volume_claims != spec.volume_claims
            for uid, it in self.departures.items()
            if it.controller == spec.controller
        }
        if not matches or spec.membership or ledger.get(spec.uid):
            return
        # The pods of a StatefulSet differ in their volumes.
        uid = min(matches, key=matches.__getitem__)
        kept = ledger.in_state(State.AWAITED)[replacement_of(uid)]
        pod.moved_from, site = self.departures[uid].node, site_of(kept.footprint)
        self.cancel(uid)
        wanted = reservation_on(ledger, spec, site)
        if not wanted or _sizes(wanted) != _sizes(kept):
            return  # Its template has been edited, so the slice would only be in its way.
        pod.kept, pod.steered = site, True
        # The old pod may be in its way until it has gone, by its team's max or its anti-affinity.
        nomination = replace(
            kept,
            state=State.NOMINATED,
            serial=pod.serial,
            marks=spec.marks,
            deadline=now + TAKE_UP_SECONDS,
            victims=frozenset([uid] if ledger.get(uid) else []),
            preempted=True,
        )
        ledger.put(spec.uid, nomination)

    def tick(self, now: float, *, leading: bool) -> list[Evict | RefuseMove]:
        refill = max(now - self._filled_at, 0) * self._per_hour / 3_600
        self._tokens, self._filled_at = min(self._tokens + refill, self._burst), now
        # A gang starts only with its last member, so its slices wait together.
        latest: dict[str, float] = {}
        for uid, departure in self.departures.items():
            if self._ledger.is_on_its_way_out(uid, now) and self._ledger.leaving[uid].terminating:
                departure.deadline = now + REPLACEMENT_SECONDS
            if is_a_gang(heir := departure.controller):
                latest[heir] = max(latest.get(heir, now), departure.deadline)
        for uid, departure in list(self.departures.items()):
            taken_up = not self._ledger.get(replacement_of(uid))
            if taken_up or now >= latest.get(departure.controller, departure.deadline):
                self.cancel(uid)
        return self._take_requests(now) if leading else []

    def pod_gone(self, uid: str, now: float) -> None:
        if (departure := self.departures.get(uid)) and self._ledger.get(replacement_of(uid)):
            departure.deadline = now + REPLACEMENT_SECONDS
            self._ledger.amend(replacement_of(uid), charged=True)

    def _take_requests(self, now: float) -> list[Evict | RefuseMove]:
        requests = self._books.replicas.requests
        if not (requests or self._asked_at):
            return []
        self._retry_at = {uid: at for uid, at in self._retry_at.items() if uid in requests}
        self._asked_at = {uid: self._asked_at.get(uid, now) for uid in requests}
        idle = (uid for uid in requests if uid not in self._ledger.leaving)
        due = (uid for uid in idle if now >= self._retry_at.get(uid, now))
        most = min(_REQUESTS_PER_TICK, max(MAX_MOVES_AT_ONCE - len(self.departures), 0))
        return [action for uid in islice(due, most) for action in self._answer(uid, now)]

    def _answer(self, uid: str, now: float) -> Sequence[Evict | RefuseMove]:
        """For the pod, or for all of its gang."""
        books, uids = self._books, movers_with(self._books, uid)
        requests = {it: books.replicas.requests[it] for it in uids if it in books.replicas.requests}
        is_whole = len(requests) == len(uids)
        self._retry_at |= dict.fromkeys(requests, now + (RETRY_SECONDS if is_whole else 1))
        if not is_whole and now < self._asked_at[uid] + ASKING_SECONDS:
            return []
        sites = {it: request.to for it, request in requests.items() if request.to}
        if not is_whole:
            outcome: Mapping[str, Promise] | str = "a gang moves whole, and not all of it was asked"
        elif len(sites) < len(requests):
            outcome = f"its annotation {MOVE_TO} cannot be read"
        else:
            with self._ledger.what_if():
                outcome = self._slices_at(uid, sites, now)
        if not isinstance(outcome, str):
            return [Evict(replace(plan_of(books, outcome, "on request"), requests=requests))]
        bound = self._ledger.in_state(State.BOUND)
        return [
            RefuseMove(it, bound[it].namespace, request.pod_name, outcome)
            for it, request in requests.items()
        ]

    def _slices_at(self, uid: str, to: Mapping[str, Site], now: float) -> dict[str, Promise] | str:
        """Text says why not."""
        books, relocator = self._books, Relocator(self._books)
        if gang := books.roster.gang_of(uid):
            return (
                why_gang_stays(books, gang, now, asked=True)
                or keep_slices(books, gang, to=to)
                or "the nodes that were asked for have no room for its gang, within its topology"
            )
        if not relocator.is_replaceable(uid):
            return "it is being moved already"
        if why := why_not_moved(books, uid, now, asked=True):
            return f"it {why.value}"
        kept = relocator.keep_slice(uid, SearchBudget(_STEPS_PER_REQUEST), to=to[uid])
        return {uid: kept} if kept else f"node {to[uid].node[:253]} has no room for it"


def _sizes(promise: Promise) -> Hashable:
    return sizes_of(share for _, share in promise.footprint.shares)
