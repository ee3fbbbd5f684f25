"""Which borrowers are spared for a while, since other pods will probably end and make the room.

A claim waits until that has cost it as much as the eviction would lose, in cards times seconds.
"""

from collections.abc import Collection
from math import inf

from gpuslice.domain.steps import Steps, batches
from gpuslice.scheduling.patience import YOUNG_SECONDS
from gpuslice.scheduling.promise import Promise, State
from gpuslice.scheduling.room.case import Case

# With no start for this long, there is nothing to wait for.
_STILL_SECONDS = 3_600.0
_PODS_PER_STEP = 5_000


class LongWork:
    def __init__(self, case: Case) -> None:
        self._case = case
        self._longest = case.books.patience.spare_work_for
        # Since then, pods with as many cards as the claim needs have started in free room.
        self._turned_over = -inf

    def measure_turnover(self) -> Steps[None]:
        """By starts rather than ends, which a new leader and `explain` could not know."""
        case, recent = self._case, list[Promise]()
        if not (case.team and case.cards and case.now < case.since + self._longest):
            return
        bound, earliest = case.books.ledger.in_state(State.BOUND), case.now - self._longest
        for some in batches(list(bound), _PODS_PER_STEP):
            yield
            found_room = (bound[uid] for uid in some if uid not in case.books.claimants)
            new = (it for it in found_room if it.started > earliest)
            recent += (it for it in new if case.books.teams.has_cards(it.footprint))
        recent.sort(key=lambda it: it.started, reverse=True)
        lacking = case.cards
        for promise in recent if recent and recent[0].started > case.now - _STILL_SECONDS else ():
            if (lacking := lacking - case.books.teams.cards_in(promise.footprint)) <= 0:
                self._turned_over = promise.started
                return
            yield

    def spares(self, pods: Collection[Promise]) -> bool:
        """Of one borrower, or of a whole gang."""
        case, began = self._case, max(it.started for it in pods)
        # What started together with it shows that the cluster filled, and not that pods end.
        if began + YOUNG_SECONDS >= min(self._turned_over, case.since):
            return False
        waited, ran = case.now - case.since, case.since - began
        cards = (case.books.teams.cards_in(it.footprint) for it in pods)
        return waited < ran or waited * case.cards < ran * sum(cards)
