"""The moves that are under way: each keeps a slice until the replacement exists to take it."""

from dataclasses import dataclass

from msgspec.structs import replace

from gpuslice.domain.names import MOVE_TO
from gpuslice.domain.placement import SearchBudget
from gpuslice.domain.site import site_of
from gpuslice.scheduling.actions import Move
from gpuslice.scheduling.pods import PendingPod
from gpuslice.scheduling.preemption import EVICTION_SECONDS, RETRY_SECONDS
from gpuslice.scheduling.room.relocator import Relocator, replacement_of
from gpuslice.scheduling.state.books import Books
from gpuslice.scheduling.state.promise import Promise, State
from gpuslice.scheduling.state.replicas import MoveRequest, Replica

# From when the old pod is gone. A StatefulSet or a Job makes the new one only then.
REPLACEMENT_SECONDS = 120.0
# kube-scheduler may have a long queue, and backs a pod off for up to 10 s.
TAKE_UP_SECONDS = 60.0
# Of one plan, and of the requested moves that are under way.
MAX_MOVES_AT_ONCE = 32
_REQUESTS_PER_TICK = 4
_STEPS_PER_REQUEST = 750


@dataclass
class _Departure:
    replica: Replica
    node: str
    deadline: float


class Moves:
    def __init__(self, books: Books, per_hour: int) -> None:
        self._books = books
        self._ledger = books.ledger
        self._per_hour = per_hour
        self._burst = min(per_hour, MAX_MOVES_AT_ONCE)
        self._tokens, self._filled_at = float(self._burst), 0.0
        # By the UID of the pod that leaves.
        self._departures: dict[str, _Departure] = {}
        self._retry_at: dict[str, float] = {}

    def __contains__(self, uid: str) -> bool:
        return uid in self._departures

    def __len__(self) -> int:
        return len(self._departures)

    @property
    def allowance(self) -> int:
        """How many pods may be moved now for the sake of others."""
        return int(self._tokens)

    def begin(self, uid: str, kept: Promise, now: float) -> None:
        self._tokens -= 1
        self._ledger.put(replacement_of(uid), replace(kept, charged=False))
        self._await(uid, now)

    def cancel(self, uid: str) -> None:
        """The pod stays after all, or nothing has replaced it."""
        if self._departures.pop(uid, None):
            self._ledger.drop(replacement_of(uid))

    def hand_over(self, pod: PendingPod, now: float) -> None:
        """Nominate a kept slice to a new pod, if it is the replacement."""
        spec, ledger = pod.spec, self._ledger
        matches = {
            uid: it.replica.volume_claims != spec.volume_claims
            for uid, it in self._departures.items()
            if it.replica.controller == spec.controller
        }
        if not matches or spec.membership or ledger.get(spec.uid):
            return
        # The pods of a StatefulSet differ in their volumes.
        uid = min(matches, key=matches.__getitem__)
        kept, departure = ledger.in_state(State.AWAITED)[replacement_of(uid)], self._departures[uid]
        pod.moved_from = departure.node
        self.cancel(uid)
        if departure.replica.demand.containers != spec.demand.containers:
            return  # Its template has been edited, so the slice would only be in its way.
        pod.kept, pod.steered = site_of(kept.footprint), True
        # The old pod may be in its way until it has gone, by its team's max or its anti-affinity.
        nomination = replace(
            kept,
            state=State.NOMINATED,
            serial=pod.serial,
            deadline=now + TAKE_UP_SECONDS,
            victims=frozenset([uid] if ledger.get(uid) else []),
            preempted=True,
        )
        ledger.put(spec.uid, nomination)

    def tick(self, now: float, *, leading: bool) -> list[Move]:
        refill = max(now - self._filled_at, 0) * self._per_hour / 3_600
        self._tokens, self._filled_at = min(self._tokens + refill, self._burst), now
        self._books.replicas.expire(now)
        for uid, departure in list(self._departures.items()):
            if uid in self._ledger.terminating:
                departure.deadline = now + REPLACEMENT_SECONDS
            if now >= departure.deadline or not leading:
                self.cancel(uid)
        return self._take_requests(now) if leading else []

    def pod_gone(self, uid: str, now: float) -> None:
        if departure := self._departures.get(uid):
            departure.deadline = now + REPLACEMENT_SECONDS
            self._ledger.amend(replacement_of(uid), charged=True)

    def _await(self, uid: str, now: float) -> None:
        node = self._ledger.in_state(State.BOUND)[uid].node
        replica = self._books.replicas.bound[uid]
        self._departures[uid] = _Departure(replica, node, now + EVICTION_SECONDS)

    def _take_requests(self, now: float) -> list[Move]:
        requests = self._books.replicas.requests
        self._retry_at = {uid: at for uid, at in self._retry_at.items() if uid in requests}
        idle = (uid for uid in requests if uid not in self._departures)
        due = [uid for uid in idle if now >= self._retry_at.get(uid, now)]
        most = min(_REQUESTS_PER_TICK, max(MAX_MOVES_AT_ONCE - len(self._departures), 0))
        return [self._grant(uid, requests[uid], now) for uid in due[:most]]

    def _grant(self, uid: str, request: MoveRequest, now: float) -> Move:
        self._retry_at[uid], relocator = now + RETRY_SECONDS, Relocator(self._books)
        move = Move(uid, self._ledger.in_state(State.BOUND)[uid].namespace, request.pod_name)
        if request.to is None:
            return replace(move, refusal=f"its annotation {MOVE_TO} cannot be read")
        if not relocator.can_move(uid):
            return replace(move, refusal="a member of a gang is never moved")
        if not relocator.keep_slice(uid, SearchBudget(_STEPS_PER_REQUEST), to=request.to):
            return replace(move, refusal=f"node {request.to.node[:253]} has no room for it")
        self._await(uid, now)
        return replace(move, node=request.to.node)
