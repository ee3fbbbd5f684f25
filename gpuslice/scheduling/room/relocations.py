"""The evictions of a move, each of which needs a slice for the replacement."""

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from gpuslice.domain.allocation import peak_shares
from gpuslice.domain.footprint import footprint_of
from gpuslice.domain.placement import SearchBudget
from gpuslice.domain.refusal import Refusal
from gpuslice.domain.steps import Steps
from gpuslice.domain.victims import Eviction, placement_without
from gpuslice.scheduling.pods import PendingPod
from gpuslice.scheduling.promise import Promise, State
from gpuslice.scheduling.room.gang_moves import keep_slices, why_gang_stays
from gpuslice.scheduling.room.pricing import Evictions, Prices
from gpuslice.scheduling.room.relocator import Relocator, replacement_of
from gpuslice.scheduling.room.victims import Victims
from gpuslice.scheduling.state.books import Books

_NEWCOMER = "the pod that room is made for"


class Relocations(Evictions):
    def __init__(
        self,
        books: Books,
        prices: Prices,
        victims: Victims,
        nodes: Sequence[str],
        lifted: Mapping[str, Promise],
        budget: SearchBudget,
        now: float,
    ) -> None:
        """`lifted` are the other pods that the search has taken off the ledger."""
        # No teammate goes, since its replacement would cost the team as much.
        super().__init__(books, prices, victims, nodes, (), budget)
        self._lifted = lifted
        self._now = now

    def _provide_for(self, pod: PendingPod, node: str, eviction: Eviction) -> Steps[bool]:
        """A replacement must not depend on another pod's going, so all of those count again."""
        ledger = self._books.ledger
        gone = {**self._lifted, **{uid: it for _, pods in self.taken for uid, it in pods.items()}}
        demand, placer = self._books.fitter.demand(pod), ledger.placer
        cost = placer.card_cost(demand)
        placement = placement_without(placer.node(node), demand, cost, eviction.victims)
        if isinstance(placement, Refusal):
            return False
        room = footprint_of(node, pod.demand, peak_shares(placement))
        with ledger.what_if() as trial:
            ledger.put(_NEWCOMER, Promise(state=State.CLOSED, footprint=room, charged=False))
            for uid, promise in gone.items():
                yield
                ledger.put(uid, replace(promise, charged=False))
            yield from ledger.refreshing()
            for victim in sorted(eviction.victims, key=lambda it: -it.cost):
                yield
                if not self._keep_room_for(victim.uid):
                    return False
            for uid in (_NEWCOMER, *gone):
                ledger.drop(uid)
            for victim in eviction.victims:  # The trial goes on without them.
                for uid in self._victims.pods_of(victim):
                    ledger.amend(replacement_of(uid), charged=True)
            trial.commit()
        return True

    def _keep_room_for(self, uid: str) -> bool:
        books, relocator = self._books, Relocator(self._books)
        if gang := books.roster.gang_of(uid):
            stays = why_gang_stays(books, gang, self._now)
            return not stays and bool(keep_slices(books, gang, as_close=True))
        return bool(relocator.keep_slice(uid, self._budget, relocator.barred_nodes(uid)))
