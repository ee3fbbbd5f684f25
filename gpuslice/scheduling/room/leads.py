"""Of the pods and gangs that could be helped, the first in line of each kind."""

from collections.abc import Hashable, Iterable, Iterator, Set
from math import inf
from typing import NamedTuple

from gpuslice.domain.gang import Wait
from gpuslice.scheduling.gangs.moved import slices_kept_for
from gpuslice.scheduling.gangs.planner import lead_of
from gpuslice.scheduling.gangs.turns import Turns
from gpuslice.scheduling.placing.waitlist import MAX_DECLINED, Waitlist
from gpuslice.scheduling.pods import PendingPod, Rank
from gpuslice.scheduling.promise import State
from gpuslice.scheduling.state.books import Books
from gpuslice.scheduling.state.roster import Gang
from gpuslice.scheduling.teams.team import Team

_SHORT_OF_ROOM = Wait.ROOM, Wait.TEAM_MAX, Wait.FAILED_TURN


class Scene(NamedTuple):
    """What is the same for every pod, at one moment."""

    now: float
    # The teams that could reclaim.
    owed: Set[Team]
    lowest_priority: float
    any_idle: bool
    may_move: bool


class _Singles(NamedTuple):
    # By all that a pod has in common with its replicas.
    leads: dict[Hashable, PendingPod]
    # By likeness: the rank of a lead that nothing has helped. Most pods stand behind one.
    plain: dict[int, Rank]
    # The pods that do not.
    front: list[PendingPod]


class Leads:
    def __init__(self, books: Books, waitlist: Waitlist, turns: Turns) -> None:
        self._books = books
        self._waitlist = waitlist
        self._turns = turns
        self._of_gang: dict[Gang, PendingPod] = {}
        self._last: _Singles | None = None

    def outdate(self) -> None:
        """After any change to the books, or to a waiting pod."""
        self._of_gang, self._last = {}, None

    def find(self, scene: Scene) -> dict[Hashable, PendingPod]:
        # While the same pods lead, those behind them need no second look.
        last = self._last
        singles = self._singles(last.front, scene) if last else None
        if not (last and singles and singles.plain == last.plain):
            singles = self._last = self._singles(self._books.pods.values(), scene)
        return dict[Hashable, PendingPod](self._gangs()) | singles.leads

    def _singles(self, pods: Iterable[PendingPod], scene: Scene) -> _Singles:
        books, (now, owed, lowest, any_idle, _) = self._books, scene
        ledger, teams, patience = books.ledger, books.teams, books.patience
        starved_since = now - min(patience.move_after or inf, patience.reserve_after or inf)
        if books.rebalances:
            starved_since = max(starved_since, now - patience.rebalance_after)
        any_on_offer = any_idle or bool(books.offers.opportunists)
        leads, plain, front = found = _Singles({}, {}, [])
        nominated = ledger.in_state(State.NOMINATED)
        for pod in pods:
            if pod.spec.membership:
                continue
            is_plain = not (pod.vouched or pod.uid in nominated or now < pod.moves_after)
            if is_plain and pod.likeness in plain and plain[pod.likeness] < pod.rank:
                continue
            front.append(pod)
            spec, since = pod.spec, pod.short_since
            if not (pod.crowded or pod.vouched or pod in self._waitlist):
                continue
            is_due = (since is not None and since <= starved_since) or (
                spec.may_preempt
                and (spec.priority > lowest or ledger.bursts or (owed and teams.of(spec) in owed))
            )
            is_due = (is_due or any_on_offer) and not spec.marks.spare_core
            if is_due and len(pod.declined) < MAX_DECLINED:
                # Those that have been helped must not stand in the way of the next.
                helped = pod.uid in nominated, now < pod.moves_after, bool(pod.vouched)
                kind = pod.known_likeness(), teams.any_user_max and teams.payer_of(spec), helped
                if kind not in leads or pod.rank < leads[kind].rank:
                    has_room = ledger.has_room(pod.uid) and not pod.reopened
                    if not (has_room or self._waitlist.is_searching(pod)):
                        leads[kind] = pod
                        if is_plain and not teams.any_user_max:
                            plain[pod.likeness] = pod.rank
        return found

    def _gangs(self) -> Iterator[tuple[Gang, PendingPod]]:
        for gang in self._books.roster.waiting:
            short_of_room = gang.holdup and gang.holdup.wait in _SHORT_OF_ROOM
            has_hope = gang in self._turns.active or (gang.nominees and not gang.reserved)
            has_hope = has_hope or slices_kept_for(self._books, gang)
            if (short_of_room or gang.part_bound_since is not None) and not has_hope:
                if gang not in self._of_gang:
                    self._of_gang[gang] = lead_of(gang.unbound.values())
                yield gang, self._of_gang[gang]
