"""Which of some candidates must leave a node for a pod to fit, at the least harm."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import cached_property
from itertools import accumulate, chain, combinations, takewhile
from math import comb

from msgspec import Struct
from msgspec.structs import replace

from gpuslice.domain.demand import Demand
from gpuslice.domain.eligibility import closed, gate_of, share_on
from gpuslice.domain.inventory import NOTHING, Share
from gpuslice.domain.koordinator_record import minor_key
from gpuslice.domain.node_state import NodeState
from gpuslice.domain.placement import CardCost, Placement, SearchBudget, place
from gpuslice.domain.refusal import Refusal
from gpuslice.domain.steps import Steps

# Past this many sets, we settle for one from which no pod can be spared.
MAX_SETS_TRIED = 260
# What one node's choice may take. It tries many sets, so each gets a short search.
MAX_STEPS = 1_500
_STEPS_PER_SET = 60
_STEPS_TO_COUNT_CARDS = 2

# One candidate of a higher order is worse than any number of a lower one.
Order = tuple[int, ...]
# The cost at each order, the highest order first. The least is the best.
Harm = tuple[tuple[Order, int], ...]
Allowances = Mapping[Hashable, float]
# By UUID.
_Lacks = list[tuple[str, Share]]


class Candidate(Struct, frozen=True, kw_only=True, gc=False):
    """A pod that may be evicted, or a gang that may be evicted whole."""

    uid: str
    order: Order
    cost: int = 1
    shares: tuple[tuple[str, Share], ...] = ()
    # What it asks of the node's totals.
    requests: Mapping[Hashable, int] = {}
    # How much its eviction takes of each allowance, such as a disruption budget.
    draws: Allowances = {}
    # Must go for a reason besides its resources, such as a host port.
    required: bool = False


class Eviction(Struct, frozen=True):
    victims: tuple[Candidate, ...]
    harm: Harm


def harm_of(victims: Iterable[Candidate]) -> Harm:
    costs: dict[Order, int] = {}
    for victim in victims:
        costs[victim.order] = costs.get(victim.order, 0) + victim.cost
    return tuple(sorted(costs.items(), reverse=True))


def permitted(victims: Iterable[Candidate], allowances: Allowances) -> bool:
    left: dict[Hashable, float] = {}
    for victim in victims:
        for key, amount in victim.draws.items():
            left[key] = left.get(key, allowances.get(key, 0)) - amount
    return all(amount >= 0 for amount in left.values())


def choose_victims(
    node: NodeState,
    demand: Demand,
    card_cost: CardCost,
    candidates: Sequence[Candidate],
    shortfall: Mapping[Hashable, int] | None = None,
    allowances: Allowances | None = None,
    budget: SearchBudget | None = None,
) -> Steps[Eviction | None]:
    """`shortfall` is what the node's totals lack; `allowances` is what each budget permits."""
    chooser = _Chooser(node, demand, card_cost, candidates, shortfall or {}, allowances or {})
    eviction = yield from chooser.best()
    if budget:
        budget.steps -= MAX_STEPS - chooser.budget.steps
    return eviction


def placement_without(
    node: NodeState,
    demand: Demand,
    card_cost: CardCost,
    gone: Sequence[Candidate],
    budget: SearchBudget | None = None,
) -> Placement | Refusal:
    freed = _freed_by(gone)
    used = tuple(
        share - freed.get(gpu.uuid, NOTHING) - freed.get(minor_key(gpu.minor), NOTHING)
        for gpu, share in zip(node.gpus, node.used, strict=True)
    )
    inventory = node.inventory
    if inventory and inventory.pods_over_grant:
        inventory = inventory.without_excess_of({each.uid for each in gone})
    return place(replace(node, used=used, inventory=inventory), demand, card_cost, budget)


def _freed_by(gone: Iterable[Candidate]) -> dict[str, Share]:
    freed: dict[str, Share] = {}
    for candidate in gone:
        for card, share in candidate.shares:
            freed[card] = freed[card] + share if card in freed else share
    return freed


def _lacks(node: NodeState, demand: Demand, candidates: Iterable[Candidate]) -> _Lacks | None:
    """What each card that suits the pod lacks for it. None if that does not tell if it fits."""
    cards = {card for candidate in candidates for card, _ in candidate.shares}
    if len(demand.containers) != 1 or demand.scope or not cards <= {it.uuid for it in node.gpus}:
        return None
    if closed(gate_of(node), demand) or any(gpu.over_grant for gpu in node.gpus):
        return None
    return [
        (gpu.uuid, share - node.free(card))
        for card, gpu in enumerate(node.gpus)
        if gpu.in_service and demand.cards.accepts(gpu)
        if (share := share_on(gpu, demand.containers[0].request)) and share.within(gpu.capacity)
    ]


def least_harm(node: NodeState, demand: Demand, candidates: Sequence[Candidate]) -> Harm:
    """A quick lower bound on what `choose_victims` finds."""
    needed, roomy = _widest_need(node, demand)
    if needed <= len(roomy) or not candidates:
        return ()
    covered = accumulate(sorted((len(it.shares) for it in candidates), reverse=True))
    fewest = 1 + sum(cards < needed - len(roomy) for cards in covered)
    cost = sum(sorted(it.cost for it in candidates)[:fewest])
    return ((min(it.order for it in candidates), cost),)


def _widest_need(node: NodeState, demand: Demand) -> tuple[int, set[str]]:
    """Of the container with the most cards: how many, and those that have room for it."""
    widest = max((it.request for it in demand.containers), key=lambda it: it.count, default=None)
    if widest is None:
        return 0, set()
    roomy = {
        gpu.uuid
        for card, (gpu, used) in enumerate(zip(node.gpus, node.used, strict=True))
        if used.core + widest.core <= gpu.core  # Much the quicker test.
        if (share := widest.share_of(gpu)) and share.within(node.free(card))
    }
    return widest.count, roomy


class _Chooser:
    def __init__(
        self,
        node: NodeState,
        demand: Demand,
        card_cost: CardCost,
        candidates: Sequence[Candidate],
        shortfall: Mapping[Hashable, int],
        allowances: Allowances,
    ) -> None:
        self.budget = SearchBudget(MAX_STEPS, _STEPS_PER_SET)
        self._node = node
        self._demand = demand
        self._card_cost = card_cost
        self._shortfall = shortfall
        self._allowances = allowances
        self._cards_needed, self._roomy = _widest_need(node, demand)
        self._candidates = candidates
        self._required = [each for each in candidates if each.required]
        self._optional = [
            each
            for each in candidates
            if not each.required
            and (each.shares or shortfall.keys() & each.requests.keys())
            and self._permitted([each])
        ]

    @cached_property
    def _lacks(self) -> _Lacks | None:
        return _lacks(self._node, self._demand, self._candidates)

    def best(self) -> Steps[Eviction | None]:
        ceilings = sorted({(), *(each.order for each in self._optional)})
        low, high = 0, len(ceilings)
        while low < high:
            middle = (low + high) // 2
            suffices = yield from self._suffices(self._up_to(ceilings[middle]))
            low, high = (low, middle) if suffices else (middle + 1, high)
        for ceiling in ceilings[low:]:
            best: Sequence[Candidate] | None = None
            for pool in self._pools(ceiling):
                best = yield from self._better_of(pool, best)
            if best is not None:
                victims = (*self._required, *best)
                return Eviction(victims, harm_of(victims))
        return None

    def _up_to(self, ceiling: Order) -> list[Candidate]:
        return [each for each in self._optional if each.order <= ceiling]

    def _pools(self, ceiling: Order) -> list[list[Candidate]]:
        """Each card's candidates, among which the exact answer is affordable, and then all."""
        pool = self._up_to(ceiling)
        by_card: dict[str, list[Candidate]] = {}
        for candidate in pool:
            for card, _ in candidate.shares:
                by_card.setdefault(card, []).append(candidate)
        return [
            *sorted((some for some in by_card.values() if len(some) < len(pool)), key=len),
            pool,
        ]

    def _better_of(
        self, pool: list[Candidate], best: Sequence[Candidate] | None
    ) -> Steps[Sequence[Candidate] | None]:
        """A set from the pool that does less harm than `best`, or else that."""
        if self.budget.spent or not (yield from self._suffices(pool)):
            return best
        kept = yield from self._without_spare(pool, sorted(pool, key=_worth_sparing))
        if self.budget.spent:  # Some of them may not have to go.
            return best
        if self._permitted(kept) and (best is None or harm_of(kept) < harm_of(best)):
            best = kept
        if not kept or len(kept) == len(pool):
            return best
        sizes = range(1, len(pool))
        counts = accumulate(comb(len(pool), size) for size in sizes)
        affordable = takewhile(lambda it: it[1] <= MAX_SETS_TRIED, zip(sizes, counts, strict=True))
        sets = chain.from_iterable(combinations(pool, size) for size, _ in affordable)
        for some in sorted(sets, key=harm_of):
            if self.budget.spent or (best is not None and harm_of(some) >= harm_of(best)):
                break
            if self._permitted(some) and (yield from self._suffices(some)):
                return some
        return best

    def _without_spare(
        self, chosen: list[Candidate], some: list[Candidate]
    ) -> Steps[list[Candidate]]:
        """Spare each of `some` in turn, if the rest suffice. Whole runs are tried at once."""
        if not some or self.budget.spent:
            return chosen
        spared = {each.uid for each in some}
        rest = [each for each in chosen if each.uid not in spared]
        if (yield from self._suffices(rest)):
            return rest
        if half := len(some) // 2:
            chosen = yield from self._without_spare(chosen, some[:half])
            chosen = yield from self._without_spare(chosen, some[half:])
        return chosen

    def _suffices(self, chosen: Sequence[Candidate]) -> Steps[bool]:
        yield
        return self._fits_without(chosen)

    def _permitted(self, chosen: Sequence[Candidate]) -> bool:
        return permitted((*self._required, *chosen), self._allowances)

    def _fits_without(self, chosen: Sequence[Candidate]) -> bool:
        gone = (*self._required, *chosen)
        self.budget.steps -= 1 + len(gone) / 64
        for resource, lacking in self._shortfall.items():
            if sum(each.requests.get(resource, 0) for each in gone) < lacking:
                return False
        freed = _freed_by(gone)
        if len(self._roomy.union(freed)) < self._cards_needed:
            return False
        if self._lacks is None:
            outcome = placement_without(
                self._node, self._demand, self._card_cost, gone, self.budget
            )
            return not isinstance(outcome, Refusal)
        roomy = [card for card, lack in self._lacks if lack.within(freed.get(card, NOTHING))]
        fits = len(roomy) >= self._cards_needed
        self.budget.steps -= _STEPS_TO_COUNT_CARDS + fits
        return fits


def _worth_sparing(candidate: Candidate) -> tuple[list[int], bool, float]:
    """The highest order first, then pods under a budget, then the dearest for the room it takes."""
    size = sum(share.memory_bytes for _, share in candidate.shares)
    return [-it for it in candidate.order], not candidate.draws, -candidate.cost / (size or 1)
