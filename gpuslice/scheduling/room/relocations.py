"""The evictions of a move, each of which needs a slice for the replacement."""

from collections.abc import Iterator, Mapping, Sequence

from msgspec.structs import replace

from gpuslice.domain.allocation import peak_shares
from gpuslice.domain.footprint import footprint_of
from gpuslice.domain.placement import SearchBudget
from gpuslice.domain.site import Site, site_of
from gpuslice.domain.victims import Eviction
from gpuslice.scheduling.gangs.planner import Shape
from gpuslice.scheduling.pods import PendingPod
from gpuslice.scheduling.room.pricing import Evictions, Prices
from gpuslice.scheduling.room.relocator import Relocator, replacement_of
from gpuslice.scheduling.room.victims import Victims
from gpuslice.scheduling.state.books import Books
from gpuslice.scheduling.state.promise import Promise, State

_STEPS_PER_NODE = 750
_STEPS_PER_SHAPE = 4_000


class Rehousing:
    """The slices for one search's victims. Most are found before its trial, which can't pause."""

    def __init__(self, books: Books, prices: Prices) -> None:
        self._ledger = books.ledger
        self._prices = prices
        self._relocator = Relocator(books)
        # By UID.
        self._found: dict[str, Site] = {}

    def weed_out(self, shapes: Sequence[Shape]) -> Iterator[None]:
        """Strike off the cheap nodes whose victims do not all fit. It pauses after each."""
        taken: dict[str, Promise] = {}
        for shape in shapes:
            known, left, found = self._prices.known[shape[0]], float(_STEPS_PER_SHAPE), 0
            priced = [(it.harm, node, it) for node, it in known.items() if it]
            for _, node, eviction in sorted(priced, key=lambda it: it[:2]):
                if found == len(shape) or left <= 0:
                    break
                if any(it.node == node for it in taken.values()):
                    continue  # The trial will price it again.
                budget = SearchBudget(_STEPS_PER_NODE)
                with self._ledger.what_if():
                    for key, promise in taken.items():
                        if not self._ledger.get(key):
                            self._ledger.put(key, promise)
                    kept = self.rehouse(shape[0], node, eviction, budget)
                left -= _STEPS_PER_NODE - budget.steps
                if kept is None:
                    known[node] = None
                else:
                    found += 1
                    taken |= {replacement_of(uid): it for uid, it in kept.items()}
                    taken[_newcomer_on(node)] = _room_for(shape[0], node, eviction)
                    self._found |= {uid: site_of(it.footprint) for uid, it in kept.items()}
                yield

    def rehouse(
        self, pod: PendingPod, node: str, eviction: Eviction, budget: SearchBudget
    ) -> dict[str, Promise] | None:
        """Keep a slice for each victim, away from the room that the pod is to have; or for none."""
        relocator, kept = self._relocator, dict[str, Promise]()
        with self._ledger.what_if() as trial:
            self._ledger.put(_newcomer_on(node), _room_for(pod, node, eviction))
            for uid in (it.uid for it in sorted(eviction.victims, key=lambda it: -it.cost)):
                if not relocator.can_move(uid):
                    return None
                site = self._found.get(uid)
                promise = relocator.keep_slice(uid, budget, to=site) if site else None
                promise = promise or relocator.keep_slice(uid, budget, relocator.barred_nodes(uid))
                if promise is None:
                    return None
                kept[uid] = promise
            self._ledger.drop(_newcomer_on(node))
            trial.commit()
        return kept


def _newcomer_on(node: str) -> str:
    return f"the pod that room is made for on {node}"


def _room_for(pod: PendingPod, node: str, eviction: Eviction) -> Promise:
    footprint = footprint_of(node, pod.demand, peak_shares(eviction.placement))
    return Promise(state=State.AWAITED, footprint=footprint)


class Relocations(Evictions):
    def __init__(
        self,
        books: Books,
        prices: Prices,
        victims: Victims,
        lowest: Mapping[str, int],
        budget: SearchBudget,
        rehousing: Rehousing,
        lifted: Mapping[str, Promise],
    ) -> None:
        """`lifted` are the other pods that the trial has taken off the ledger."""
        known = {node for some in prices.known.values() for node, it in some.items() if it}
        priced = {node: order for node, order in lowest.items() if node in known}
        super().__init__(books, prices, victims, priced, budget)
        self._rehousing = rehousing
        self._lifted = lifted

    def _evict_a_teammate(self, pod: PendingPod) -> bool:
        return False  # Its replacement would cost the team as much.

    def _provide_for(self, pod: PendingPod, node: str, eviction: Eviction) -> bool:
        """A replacement must not depend on another pod's going, so all of those count again."""
        ledger = self._books.ledger
        gone = {**self._lifted, **{uid: it for _, pods in self.taken for uid, it in pods.items()}}
        for uid, promise in gone.items():
            ledger.put(uid, replace(promise, charged=False))
        kept = self._rehousing.rehouse(pod, node, eviction, self._budget)
        for uid in gone:
            ledger.drop(uid)
        for uid in kept or ():  # The trial goes on without the victims.
            ledger.amend(replacement_of(uid), charged=True)
        return kept is not None
