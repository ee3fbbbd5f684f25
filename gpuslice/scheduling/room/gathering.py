"""A gang's reservation moves to whatever room comes free first.

Some nodes of a cluster drain much sooner than any that were chosen beforehand.
"""

from collections import Counter
from collections.abc import Sequence

from msgspec.structs import replace

from gpuslice.domain.demand import Demand
from gpuslice.domain.placement import SearchBudget
from gpuslice.domain.refusal import Refusal
from gpuslice.scheduling.patience import RESERVATION_SECONDS
from gpuslice.scheduling.pods import PendingPod
from gpuslice.scheduling.promise import State
from gpuslice.scheduling.room.sparing import have_room
from gpuslice.scheduling.state.books import Books
from gpuslice.scheduling.state.roster import Gang

# When a member gains its room, the reservation lasts longer for each that has, as there is more to
# lose. But no longer than the first of these from then on, nor than the second in all.
_LONGEST_PAUSE_SECONDS = 4 * RESERVATION_SECONDS
LONGEST_SECONDS = 24 * RESERVATION_SECONDS
_STEPS = 200


class Gathering:
    def __init__(self, books: Books) -> None:
        self._books = books
        self._ledger = books.ledger
        # By gang: the latest end of its reservation, and the most seats it has had on each node.
        self._progress: dict[Gang, tuple[float, Counter[str]]] = {}

    def take_freed_room(self, now: float) -> None:
        """Before single pods are offered it. Those that outrank the gang still take it."""
        gangs = (gang for gang in self._books.roster.waiting if gang.reserved)
        self._progress = {gang: self._gather(gang, now) for gang in gangs}

    def _gather(self, gang: Gang, now: float) -> tuple[float, Counter[str]]:
        ledger, known = self._ledger, self._progress.get(gang)
        if known and not ledger.roomier:
            return known
        kept = [it for it in gang.nominees if it in ledger.in_state(State.NOMINATED)]
        lacking = [it for it in kept if not self._has_room(gang, it)]
        lacking.sort(key=lambda it: -len(ledger.promises_on(gang.nominees[it].node)))
        budget, freed = (
            SearchBudget(_STEPS),
            [it for it in ledger.roomier if it not in gang.declined],
        )
        left, too_large = set[str](), set[Demand]()
        for pod in map(gang.unbound.__getitem__, lacking):
            if pod.spec.pod_rules or pod.spec.volume_claims:  # Only a search knows where it may go.
                left.add(pod.uid)
                continue
            fitting = [] if pod.demand in too_large else self._fitting(pod, freed, budget)
            if not fitting:
                too_large.add(pod.demand)
            if self._move(gang, pod, fitting, budget):
                too_large.clear()  # It has left room behind.
            else:
                left.add(pod.uid)
        seats = Counter(gang.nominees[uid].node for uid in kept if uid not in left)
        latest, before = known or (now + LONGEST_SECONDS, seats)
        # Room that an urgent pod has taken and left again is no progress.
        if seats - before:
            pause = min(RESERVATION_SECONDS * (1 + seats.total()), _LONGEST_PAUSE_SECONDS)
            gang.reserved_until = min(now + pause, latest)
        return latest, before | seats

    def _has_room(self, gang: Gang, uid: str) -> bool:
        return have_room(self._books, [gang.nominees[uid]], ())

    def _fitting(self, pod: PendingPod, freed: Sequence[str], budget: SearchBudget) -> list[str]:
        if budget.spent or not freed:
            return []
        budget.steps -= 1
        placer, compute = self._ledger.placer, pod.demand.compute
        roomy = [it for it in freed if placer.node(it).free_compute >= compute]
        return placer.filter(pod.demand, roomy, budget)[0] if roomy else []

    def _move(
        self, gang: Gang, pod: PendingPod, fitting: Sequence[str], budget: SearchBudget
    ) -> bool:
        books, ledger, old = self._books, self._ledger, gang.nominees[pod.uid]
        for node in fitting:
            is_open = (
                ledger.placer.node(node).hosts(pod.demand) and node not in ledger.closed_nodes()
            )
            if not (is_open and self._is_as_good(gang, pod, node, old.node)):
                continue
            with ledger.what_if() as trial:
                ledger.drop(pod.uid)
                if isinstance(books.fitter.grant(pod, node, State.NOMINATED, budget), Refusal):
                    continue
                new = replace(old, footprint=ledger.in_state(State.NOMINATED)[pod.uid].footprint)
                ledger.put(pod.uid, new)
                trial.commit()
            gang.nominees[pod.uid] = new
            return True
        return False

    def _is_as_good(self, gang: Gang, pod: PendingPod, node: str, old: str) -> bool:
        nodes = self._books.nodes
        keys = {gang.topology_key, *(it.levels.set_key for it in gang.stated)} - {""}
        is_near = all(nodes.labels(node).get(key) == nodes.labels(old).get(key) for key in keys)
        return is_near and nodes.suits(node, pod.spec.rules)
