"""Which borrowers are spared for a while, since other pods will probably end and make the room.

A claim waits until that has cost it as much as the eviction would lose, in cards times seconds.
"""

from collections.abc import Mapping
from math import inf

from gpuslice.domain.steps import Steps, batches, sorting
from gpuslice.scheduling.patience import YOUNG_SECONDS
from gpuslice.scheduling.pods import created_of
from gpuslice.scheduling.promise import Promise, State
from gpuslice.scheduling.room.case import Case

_WAITED_SECONDS = 60.0
_PODS_PER_STEP = 2_000


class LongWork:
    def __init__(self, case: Case) -> None:
        self._case = case
        # Since then, pods with as many cards as the claim needs have started in free room.
        self._turned_over = -inf

    def measure_turnover(self) -> Steps[None]:
        """By starts rather than ends, which a new leader and `explain` could not know."""
        case, books = self._case, self._case.books
        earliest = case.now - books.patience.spare_work_for
        if not case.cards or case.since <= earliest:
            return
        found_room, lacking = list[Promise](), case.cards
        bound = books.ledger.in_state(State.BOUND)
        for some in batches(bound, _PODS_PER_STEP):
            yield
            found_room += (bound[uid] for uid in some if self._shows_turnover(uid, bound[uid]))
        for promise in (yield from sorting(found_room, lambda it: -it.started, _PODS_PER_STEP)):
            if lacking == case.cards and promise.started <= earliest:
                return
            if (lacking := lacking - books.teams.cards_in(promise.footprint)) <= 0:
                self._turned_over = promise.started
                return
            yield

    def spares_pod(self, uid: str, promise: Promise) -> bool:
        return self._spares({uid: promise}, promise.started)

    def spares_gang(self, members: Mapping[str, Promise]) -> bool:
        """It would have to gather its room again, so its wait counts as work."""
        began = max(min(created_of(it.serial), it.started) for it in members.values())
        return self._spares(members, began)

    def _shows_turnover(self, uid: str, promise: Promise) -> bool:
        """The claimant's own team may only have taken the last idle cards, unless it waited."""
        books = self._case.books
        has_waited = promise.started > created_of(promise.serial) + _WAITED_SECONDS
        is_rival = books.teams.are_rivals(self._case.lead.spec, promise)
        return uid not in books.claimants and (has_waited or is_rival)

    def _spares(self, pods: Mapping[str, Promise], began: float) -> bool:
        case = self._case
        # What started together with it shows that the cluster filled, and not that pods end.
        if began + YOUNG_SECONDS >= min(self._turned_over, case.since):
            return False
        waited, ran = case.now - case.since, case.since - began
        cards = (case.books.teams.cards_of(*it) for it in pods.items())
        return waited < ran or waited * case.cards < ran * sum(cards)
