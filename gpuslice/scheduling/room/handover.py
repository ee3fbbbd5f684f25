"""The room that is kept, as each node's annotation shows it, so that a failover loses none.

Reservations are not here: a waiting pod's own status shows its reservation.
"""

from collections.abc import Hashable, Iterator, Sequence
from math import inf

from msgspec.structs import replace

from gpuslice.domain.footprint import Footprint
from gpuslice.domain.inventory import Share
from gpuslice.domain.kept_room import MAX_ENTRIES, Kept, KeptFor, KeptSlice
from gpuslice.domain.marks import Marks
from gpuslice.domain.site import site_of
from gpuslice.scheduling.actions import Keep
from gpuslice.scheduling.gangs.kept import VACANCY_SECONDS, KeptRoom
from gpuslice.scheduling.patience import EVICTION_SECONDS, REPLACEMENT_SECONDS
from gpuslice.scheduling.promise import Promise, State
from gpuslice.scheduling.room.commit import Commits
from gpuslice.scheduling.room.moves import Departure, Moves
from gpuslice.scheduling.room.relocator import replacement_of
from gpuslice.scheduling.state.books import Books

_STATES = {
    KeptFor.POD: State.NOMINATED,
    KeptFor.REPLACEMENT: State.AWAITED,
    KeptFor.MEMBER: State.VACATED,
}


class Handover:
    def __init__(self, books: Books, gangs_room: KeptRoom, moves: Moves, commits: Commits) -> None:
        self._books = books
        self._ledger = books.ledger
        self._gangs_room = gangs_room
        self._moves = moves
        self._commits = commits
        # By node: what its annotation shows.
        self._shown: dict[str, Sequence[Kept]] = {}
        # By node: whose room this leader has last asked it to show. None until it leads.
        self._told: dict[str, frozenset[str] | None] | None = None
        # The ledger's version then, unless `_told` has changed since.
        self._told_at: int | None = None

    def observe(self, node: str, kept: Sequence[Kept]) -> None:
        if kept:
            self._shown[node] = kept
        else:
            self._shown.pop(node, None)

    def stand_by(self) -> None:
        self._told = self._told_at = None

    def take_over(self, now: float) -> None:
        """Once for each spell as leader. What no longer has room, or a pod, is left out."""
        if self._told is not None:
            return
        self._told = dict.fromkeys(self._shown)
        claims: dict[Hashable, dict[str, Promise]] = {}
        for node, kept in ((node, it) for node, some in self._shown.items() for it in some):
            if kept.kept_for is not KeptFor.POD:
                self._keep_for_replacement(node, kept, now)
            elif (pod := self._books.pods.get(kept.uid)) and not self._ledger.get(kept.uid):
                promise = _promise_of(node, kept, pod.spec.marks, serial=pod.serial)
                footprint = replace(promise.footprint, partitions=pod.demand.partitions)
                promise = replace(promise, footprint=footprint)
                claims.setdefault(self._books.roster.gang_of(pod.uid) or pod, {})[pod.uid] = promise
                if kept.moved_from:
                    pod.moved_from, pod.kept = kept.moved_from, site_of(promise.footprint)
        for places in claims.values():
            self._keep_for_claim(places, now)
        for pod in sorted(self._books.pods.values(), key=lambda it: it.serial, reverse=True):
            self._moves.hand_over(pod, now)

    def kept_on(self, node: str) -> list[Kept]:
        return [kept for its_node, kept in self._kept() if its_node == node][:MAX_ENTRIES]

    def forget(self, node: str) -> None:
        """Its annotation could not be written."""
        if self._told is not None:
            self._told[node] = self._told_at = None

    def take_changed(self) -> list[Keep]:
        if self._told_at == self._ledger.version:
            return []
        uids, told, self._told_at = dict[str, set[str]](), self._told or {}, self._ledger.version
        for uid, promise in self._ledger.kept():
            uids.setdefault(promise.node, set()).add(uid)
        self._told = {node: frozenset(some) for node, some in uids.items()}
        nodes = told.keys() | uids.keys()
        return [Keep(it) for it in sorted(nodes) if told.get(it, set()) != uids.get(it, set())]

    def _kept(self) -> Iterator[tuple[str, Kept]]:
        moved = {replacement_of(uid): (uid, it) for uid, it in self._moves.departures.items()}
        kinds = {state: kind for kind, state in _STATES.items()}
        for key, promise in self._ledger.kept():
            footprint, pod = promise.footprint, self._books.pods.get(key)
            uid, departure = moved.get(key, (key, None))
            yield (
                promise.node,
                Kept(
                    kept_for=kinds[promise.state],
                    uid=uid,
                    namespace=promise.namespace,
                    team=promise.marks.team,
                    priority=promise.priority,
                    slices=tuple(
                        KeptSlice(it, s.core, s.memory_bytes, s.slots) for it, s in footprint.shares
                    ),
                    cpu_millis=footprint.cpu_millis,
                    ram_bytes=footprint.ram_bytes,
                    closes_node=promise.closes_node,
                    controller=departure.controller if departure else promise.marks.workload,
                    moved_from=departure.node
                    if departure
                    else pod.moved_from
                    if pod and pod.kept
                    else "",
                    volume_claims=departure.volume_claims[:8] if departure else (),
                    member=self._gangs_room.record_of(key),
                ),
            )

    def _keep_for_replacement(self, node: str, kept: Kept, now: float) -> None:
        ledger, old = self._ledger, self._ledger.get(kept.uid)
        deadline = now + VACANCY_SECONDS if kept.kept_for is KeptFor.MEMBER else inf
        marks = Marks(workload=kept.controller, team=kept.team)
        promise = _promise_of(node, kept, marks, deadline=deadline)
        if not self._has_room({"kept": promise}, frozenset()):
            return
        if kept.kept_for is KeptFor.MEMBER:
            if old is None:
                self._gangs_room.take_over(kept.uid, promise, kept.member)
        # A pod that still runs was never evicted.
        elif (old is None or kept.uid in ledger.leaving) and kept.uid not in self._moves.departures:
            until = now + REPLACEMENT_SECONDS
            departure = Departure(kept.controller, kept.volume_claims, kept.moved_from, until)
            self._moves.keep(kept.uid, promise, departure)

    def _keep_for_claim(self, places: dict[str, Promise], now: float) -> None:
        """It waits for what is leaving its nodes, or its team."""
        teams, nodes = self._books.teams, {promise.node for promise in places.values()}
        first = next(iter(places.values()))
        over_max = not self._has_room(places, frozenset(), under_max=True)
        victims = frozenset(
            uid
            for uid, it in self._ledger.leaving.items()
            if self._ledger.is_on_its_way_out(uid, now)
            if it.node in nodes or (over_max and teams.share_a_limit(first, it))
        )
        if self._has_room(places, victims):
            self._commits.nominate(places, victims, now + EVICTION_SECONDS, now)

    def _has_room(
        self, places: dict[str, Promise], without: frozenset[str], *, under_max: bool = False
    ) -> bool:
        ledger, teams = self._ledger, self._books.teams
        with ledger.what_if():
            for uid in without:
                ledger.drop(uid)
            for uid, promise in places.items():
                ledger.put(uid, promise)
            if under_max:
                return teams.are_within(teams.drawn_on(places.values()))
            return all(ledger.has_room_for(it.footprint) for it in places.values())


def _promise_of(
    node: str, kept: Kept, marks: Marks, serial: int = 0, deadline: float = inf
) -> Promise:
    shares = ((it.uuid, Share(it.core, it.memory_bytes, it.slots)) for it in kept.slices)
    footprint = Footprint(
        node=node, shares=tuple(shares), cpu_millis=kept.cpu_millis, ram_bytes=kept.ram_bytes
    )
    return Promise(
        state=_STATES[kept.kept_for],
        footprint=footprint,
        priority=kept.priority,
        namespace=kept.namespace,
        serial=serial,
        marks=marks,
        closes_node=kept.closes_node,
        deadline=deadline,
    )
