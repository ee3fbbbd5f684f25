"""The record of each pod that waits: made, kept up with its edits, and forgotten."""

from itertools import count

from msgspec.structs import replace

from gpuslice.domain.gang import Membership
from gpuslice.scheduling.gangs.gangs import Gangs
from gpuslice.scheduling.placing.backoff import Backoff
from gpuslice.scheduling.placing.clearances import Clearances
from gpuslice.scheduling.placing.waitlist import Waitlist
from gpuslice.scheduling.pods import PendingPod, UnboundPod, rank_of
from gpuslice.scheduling.promise import State
from gpuslice.scheduling.room.idle import Replacements
from gpuslice.scheduling.room.moves import Moves
from gpuslice.scheduling.room.reservations import Reservations
from gpuslice.scheduling.state.books import Books

# A pod that the watch has not shown by then may not exist.
UNWATCHED_SECONDS = 60.0


class Tracker:
    def __init__(
        self,
        books: Books,
        waitlist: Waitlist,
        gangs: Gangs,
        moves: Moves,
        reservations: Reservations,
        clearances: Clearances,
        backoff: Backoff,
        replacements: Replacements,
    ) -> None:
        self.arrivals = count()
        # The pods that only kube-scheduler has told of, and when.
        self.unwatched: dict[str, float] = {}
        self._books, self._ledger, self._pods = books, books.ledger, books.pods
        self._waitlist = waitlist
        self._gangs = gangs
        self._moves = moves
        self._reservations = reservations
        self._clearances = clearances
        self._backoff = backoff
        self._replacements = replacements

    def track(self, spec: UnboundPod, now: float) -> PendingPod:
        """The pod's record, made or brought up to date."""
        spec = self._replacements.marked(spec)
        self._books.pods_version += 1
        if spec.membership:
            spec = replace(spec, membership=self._books.roster.resolve(spec.membership))
        if spec.marks.spare_core and spec.uid and not self._ledger.may_be_bound(spec.uid):
            self._books.offers.waiting_opportunists.add(spec.uid)
        if (pod := self._pods.get(spec.uid)) is None:
            return self._add(spec, now)
        self._update(pod, spec, now)
        return pod

    def backs_off(self, spec: UnboundPod, now: float) -> bool:
        """Such a pod is not tracked, so that it gets no room, victim or node while it waits."""
        is_new = spec.uid not in self._pods and not self._ledger.get(spec.uid)
        return is_new and self._backoff.holds(spec, now)

    def expire(self, now: float) -> None:
        for uid, since in list(self.unwatched.items()):
            if since + UNWATCHED_SECONDS <= now and not self._ledger.get(uid):
                self.forget(uid, now)

    def forget(
        self, uid: str, now: float, membership: Membership | None = None, terms: str | None = None
    ) -> None:
        """As a pending pod. A bound one keeps its `membership`."""
        self.unwatched.pop(uid, None)
        self._books.stock_filters.forget(uid)
        self._books.offers.waiting_opportunists.discard(uid)
        self._backoff.waiting.pop(uid, None)
        if pod := self._pods.pop(uid, None):
            self._books.pods_version += 1
            self._waitlist.remove(pod)
            self._clearances.forget(uid)
            bound = uid in self._ledger.in_state(State.BOUND)
            self._reservations.forget(pod.spec, bound=bound)
            if not bound:
                self._books.replicas.set_controller(uid, "")
        self._gangs.set_member(uid, membership, now, terms)

    def _add(self, spec: UnboundPod, now: float) -> PendingPod:
        pod = PendingPod(spec, rank_of(spec, next(self.arrivals)), now)
        if spec.unschedulable_since is not None:  # It has waited under an earlier leader.
            pod.waits_since = pod.short_since = min(spec.unschedulable_since, now)
        if spec.uid and spec.uid not in self._ledger.in_state(State.BOUND):
            self._pods[spec.uid], self.unwatched[spec.uid] = pod, now
            self._gangs.set_member(spec.uid, spec.membership, now)
            self._books.replicas.set_controller(spec.uid, spec.controller)
            self._reservations.observe(spec)
            self._books.stock_filters.set_anti_affinity(spec.uid, spec.shuns)
            self._moves.hand_over(pod, now)
            self._clearances.admit(pod, now)
        return pod

    def _update(self, pod: PendingPod, spec: UnboundPod, now: float) -> None:
        old, pod.spec, pod.likeness = pod.spec, spec, 0
        self._reservations.observe(spec, old.reserved)
        payer_of = self._books.teams.payer_of
        is_relabelled = old.marks != spec.marks and payer_of(old) != payer_of(spec)
        if old.marks != spec.marks and rank_of(old, 0)[0] != rank_of(spec, 0)[0]:
            pod.rank, is_relabelled = rank_of(spec, pod.rank[2]), True
        if is_relabelled and not self._ledger.may_be_bound(spec.uid):
            self._reservations.end(spec.uid)
            self._ledger.drop(spec.uid)
        if is_relabelled or (old.demand, old.rules) != (spec.demand, spec.rules):
            self._waitlist.remove(pod)
            self._gangs.edited(pod)
        if old.membership != spec.membership:
            self._waitlist.remove(pod)
            self._gangs.set_member(spec.uid, spec.membership, now)
            if not self._ledger.may_be_bound(spec.uid):
                self._ledger.drop(spec.uid)
