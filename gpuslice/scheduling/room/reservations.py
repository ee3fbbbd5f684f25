"""Room that is left to drain for a pod or a gang that has waited long.

A reservation is a nomination beside the pods that still run there. So each piece that they free is
taken already, except for a more urgent pod.
"""

from dataclasses import dataclass

from msgspec.structs import replace

from gpuslice.domain.allocation import peak_shares
from gpuslice.domain.footprint import footprint_of
from gpuslice.domain.inventory import NOTHING
from gpuslice.domain.placement import SearchBudget, place
from gpuslice.domain.refusal import Refusal
from gpuslice.domain.site import Site, site_of
from gpuslice.scheduling.actions import Announce
from gpuslice.scheduling.patience import RESERVATION_SECONDS
from gpuslice.scheduling.placing.waitlist import Waitlist
from gpuslice.scheduling.pods import BY_RANK, PendingPod, UnboundPod
from gpuslice.scheduling.promise import Promise, State
from gpuslice.scheduling.state.books import Books
from gpuslice.scheduling.state.fitter import only_on
from gpuslice.scheduling.state.ledger import Ledger

# Reserved room stands idle, so there are few: one for every so many nodes, up to a limit.
MAX_RESERVATIONS = 4
NODES_PER_RESERVATION = 8
_ANNOUNCE_AGAIN_SECONDS = 15.0
_STEPS = 750


@dataclass
class _Reservation:
    promise: Promise
    deadline: float
    # The fewest pods that have been in its way.
    blockers: int


def reservation_on(ledger: Ledger, pod: UnboundPod, site: Site) -> Promise | None:
    """None if the pod would not fit there even with the node to itself."""
    placer, demand = ledger.placer, only_on(pod.demand, site.cards)
    node = placer.node(site.node)
    empty = replace(node, used=(NOTHING,) * len(node.gpus))
    placement = place(empty, demand, placer.card_cost(demand), SearchBudget(_STEPS))
    if isinstance(placement, Refusal):
        return None
    return Promise(
        state=State.NOMINATED,
        footprint=footprint_of(site.node, demand, peak_shares(placement)),
        priority=pod.priority,
        namespace=pod.namespace,
        marks=pod.marks,
        preempted=True,
        reserved=True,
        charged=bool(pod.membership),
    )


class Reservations:
    def __init__(self, books: Books, waitlist: Waitlist) -> None:
        self._enabled = books.patience.reserve_after > 0
        self._books = books
        self._ledger = books.ledger
        self._pods = books.pods
        self._waitlist = waitlist
        # By UID. A gang keeps its own.
        self._singles: dict[str, _Reservation] = {}
        # The node that last did not drain for a pod, and until when it is not tried again.
        self._given_up: dict[str, tuple[str, float]] = {}
        # The pods whose status shows a reservation.
        self._shown: set[str] = set()
        # What this leader last decided for a pod, and when it said so.
        self._told: dict[str, tuple[Site | None, float]] = {}
        self._due: list[Announce] = []
        # By UID: the reservations, if the pods were last found to show just these.
        self._as_shown: dict[str, Promise] | None = None
        # The ledger's `room_version` at the last look at how they drain.
        self._looked_at = -1

    def __len__(self) -> int:
        return len(self._singles) + sum(gang.reserved for gang in self._books.roster.waiting)

    def may_reserve(self, pod: PendingPod) -> bool:
        if self._books.roster.gang_of(pod.uid):  # A gang's can be large, so one at a time.
            return not any(gang.reserved for gang in self._books.roster.waiting)
        ahead = [it for it in self._singles.values() if it.promise.priority >= pod.spec.priority]
        is_free = len(ahead) < self._limit and pod.uid not in self._singles
        return is_free and not self._books.fitter.at_limit(pod)

    def ruled_out(self, pod: PendingPod) -> set[str]:
        return {self._given_up[pod.uid][0]} if pod.uid in self._given_up else set()

    def make(self, uid: str, promise: Promise, now: float) -> None:
        """For a single pod. If that is one too many, the least urgent ends."""
        # Uncharged, or the pod's own reservation could keep it from room elsewhere.
        promise = replace(promise, charged=False)
        self._ledger.put(uid, promise)
        self._looked_at = -1
        self._singles[uid] = _Reservation(
            promise, now + RESERVATION_SECONDS, self._blockers(promise)
        )
        if len(self._singles) > self._limit:
            self.end(max(self._singles, key=lambda it: self._pods[it].rank))

    def end(self, uid: str) -> None:
        if self._singles.pop(uid, None):
            self._ledger.drop_reservation(uid)

    def observe(self, pod: UnboundPod, before: Site | None = None) -> None:
        (self._shown.add if pod.reserved else self._shown.discard)(pod.uid)
        if pod.reserved != before:
            self._as_shown = None
        told, _ = self._told.get(pod.uid, (None, 0.0))
        if pod.reserved not in (None, before, told):  # As `gpuslice defrag` writes one.
            self._told.pop(pod.uid, None)

    def forget(self, pod: UnboundPod, *, bound: bool) -> None:
        self.end(pod.uid)
        self._given_up.pop(pod.uid, None)
        self._shown.discard(pod.uid)
        self._as_shown = None
        told, _ = self._told.pop(pod.uid, (None, 0.0))
        if bound and (told or pod.reserved):
            self._due.append(Announce(pod, None))

    def renew(self, now: float) -> None:
        """Take over an earlier leader's, and put back those that an urgent pod has displaced."""
        untold = map(self._pods.__getitem__, self._shown.difference(self._told))
        for pod in sorted(untold, key=BY_RANK):
            self._take_over(pod, now)
        for uid, reservation in list(self._singles.items()):
            if self._ledger.has_room(uid) or self._pods[uid] not in self._waitlist:
                self.end(uid)
            elif not self._ledger.get(uid):
                self._ledger.put(uid, reservation.promise)

    def tick(self, now: float, *, leading: bool) -> list[Announce]:
        due, self._due = self._due, []
        self._given_up = {uid: it for uid, it in self._given_up.items() if now < it[1]}
        changed, self._looked_at = (
            self._looked_at != self._ledger.room_version,
            self._ledger.room_version,
        )
        for uid, reservation in list(self._singles.items()):
            if changed and (blockers := self._blockers(reservation.promise)) < reservation.blockers:
                reservation.blockers, reservation.deadline = blockers, now + RESERVATION_SECONDS
            if now >= reservation.deadline:
                self._given_up[uid] = reservation.promise.node, now + RESERVATION_SECONDS
                self._pods[uid].short_since = now
            if now >= reservation.deadline or not leading or (changed and not self._can_drain(uid)):
                self.end(uid)
        if not leading:
            self._told.clear()
        return [*due, *self._announcements(now)] if leading else []

    @property
    def _limit(self) -> int:
        return max(1, min(MAX_RESERVATIONS, len(self._books.nodes) // NODES_PER_RESERVATION))

    def _blockers(self, promise: Promise) -> int:
        cards, others = dict(promise.footprint.shares), self._ledger.promises_on(promise.node)
        bound = (it.footprint.shares for it in others.values() if it.state is State.BOUND)
        return sum(any(card in cards for card, _ in shares) for shares in bound)

    def _can_drain(self, uid: str) -> bool:
        pod, footprint = self._pods[uid], self._singles[uid].promise.footprint
        gpus = (self._ledger.gpu(footprint.node, card) for card, _ in footprint.shares)
        suits = self._books.nodes.suits(footprint.node, pod.spec.rules)
        return suits and all(gpu and gpu.in_service for gpu in gpus)

    def _take_over(self, pod: PendingPod, now: float) -> None:
        site, gang = pod.spec.reserved, self._books.roster.gang_of(pod.uid)
        self._told[pod.uid] = site, now
        promise = site and reservation_on(self._ledger, pod.spec, site)
        if not (promise and self._enabled) or self._ledger.has_room(pod.uid):
            return
        self._ledger.drop(pod.uid)
        if gang is None and pod.demand.containers:
            self._waitlist.add(pod)
            self.make(pod.uid, promise, now)
            self._ledger.gained_room(promise.node)  # It may have drained meanwhile.
        elif gang and (gang.reserved or not gang.nominees):
            gang.nominees[pod.uid], gang.reserved_until = promise, now + RESERVATION_SECONDS

    def _announcements(self, now: float) -> list[Announce]:
        promises = {uid: it.promise for uid, it in self._singles.items()}
        for gang in self._books.roster.waiting:
            promises |= gang.nominees if gang.reserved else {}
        if promises == self._as_shown:
            return []
        actions, self._as_shown = [], promises
        # An edit would spoil the Binding of a pod that has room, so that one is told afterwards.
        for uid in sorted((promises.keys() | self._shown) & self._pods.keys()):
            site = site_of(promises[uid].footprint) if uid in promises else None
            if self._pods[uid].spec.reserved == site:
                continue
            (told, at), self._as_shown = self._told.get(uid, (None, now)), None
            unsaid = told != site or now >= at + _ANNOUNCE_AGAIN_SECONDS
            if unsaid and not self._ledger.has_room(uid):
                self._told[uid] = site, now
                actions.append(Announce(self._pods[uid].spec, site))
        return actions
