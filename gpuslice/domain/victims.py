"""Which pods must leave a node for another to fit.

The best set has the lowest top priority, then the fewest pods, then the lowest priorities.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations
from math import comb

from msgspec import Struct
from msgspec.structs import replace

from gpuslice.domain.demand import Demand
from gpuslice.domain.inventory import NOTHING, Share
from gpuslice.domain.koordinator_record import minor_key
from gpuslice.domain.node_state import NodeState
from gpuslice.domain.placement import CardCost, Placement, place
from gpuslice.domain.refusal import Refusal

# Past this many sets of one size, we settle for a set from which no pod can be spared.
MAX_SETS_TRIED = 200
_NOBODY = -(1 << 40)


class Candidate(Struct, frozen=True, kw_only=True):
    """A pod that may be evicted."""

    uid: str
    priority: int
    shares: tuple[tuple[str, Share], ...] = ()
    # What it asks of the node's totals.
    requests: Mapping[str, int] = {}
    # The disruption budget that covers it.
    budget: str | None = None
    # Already on its way out, so its room costs nothing.
    leaving: bool = False
    # Must go for a reason that we do not model.
    required: bool = False


class Eviction(Struct, frozen=True):
    victims: tuple[Candidate, ...]
    placement: Placement

    @property
    def harm(self) -> tuple[int, int, int]:
        return _harm(self.victims)


def _harm(victims: Sequence[Candidate]) -> tuple[int, int, int]:
    priorities = [victim.priority for victim in victims]
    return max(priorities, default=_NOBODY), len(victims), sum(priorities)


def choose_victims(
    node: NodeState,
    demand: Demand,
    card_cost: CardCost,
    candidates: Sequence[Candidate],
    shortfall: Mapping[str, int] | None = None,
    allowances: Mapping[str, int] | None = None,
) -> Eviction | None:
    """`shortfall` is what the node's totals lack; `allowances` is what each budget permits."""
    return _Chooser(node, demand, card_cost, candidates, shortfall or {}, allowances or {}).best()


class _Chooser:
    def __init__(
        self,
        node: NodeState,
        demand: Demand,
        card_cost: CardCost,
        candidates: Sequence[Candidate],
        shortfall: Mapping[str, int],
        allowances: Mapping[str, int],
    ) -> None:
        self._node = node
        self._demand = demand
        self._card_cost = card_cost
        self._shortfall = shortfall
        self._allowances = allowances
        self._leaving = [each for each in candidates if each.leaving]
        self._required = [each for each in candidates if each.required and not each.leaving]
        self._optional = [
            each
            for each in candidates
            if not (each.leaving or each.required)
            and (each.shares or shortfall.keys() & each.requests.keys())
            and self._permitted([each])
        ]

    def best(self) -> Eviction | None:
        for ceiling in sorted({_NOBODY, *(each.priority for each in self._optional)}):
            sets = [
                chosen
                for pool in self._pools(ceiling)
                if (chosen := self._fewest_of(pool)) is not None
            ]
            if sets:
                chosen = min(sets, key=_harm)
                placement = self._placement_without(chosen)
                assert placement is not None
                return Eviction((*self._required, *chosen), placement)
        return None

    def _pools(self, ceiling: int) -> Iterator[list[Candidate]]:
        """All candidates, and then each card's, among which the exact answer is affordable."""
        pool = [each for each in self._optional if each.priority <= ceiling]
        if self._placement_without(pool) is None:
            return
        yield pool
        by_card: dict[str, list[Candidate]] = {}
        for candidate in pool:
            for card, _ in candidate.shares:
                by_card.setdefault(card, []).append(candidate)
        yield from (some for some in by_card.values() if len(some) < len(pool))

    def _fewest_of(self, pool: list[Candidate]) -> Sequence[Candidate] | None:
        if self._placement_without(pool) is None:
            return None
        kept = pool
        for candidate in sorted(pool, key=_worth_sparing):
            rest = [each for each in kept if each is not candidate]
            if self._placement_without(rest) is not None:
                kept = rest
        fallback = kept if self._permitted(kept) else None
        if not kept:
            return fallback
        for size in range(1, len(kept if fallback is not None else pool) + 1):
            if comb(len(pool), size) > MAX_SETS_TRIED:
                break
            for some in sorted(combinations(pool, size), key=_harm):
                if self._permitted(some) and self._placement_without(some) is not None:
                    return some
        return fallback

    def _permitted(self, chosen: Sequence[Candidate]) -> bool:
        taken = Counter(each.budget for each in (*self._required, *chosen))
        return all(
            budget is None or count <= self._allowances.get(budget, 0)
            for budget, count in taken.items()
        )

    def _placement_without(self, chosen: Sequence[Candidate]) -> Placement | None:
        gone = (*self._leaving, *self._required, *chosen)
        for resource, lacking in self._shortfall.items():
            if sum(each.requests.get(resource, 0) for each in gone) < lacking:
                return None
        freed: dict[str, Share] = {}
        for candidate in gone:
            for card, share in candidate.shares:
                freed[card] = freed.get(card, NOTHING) + share
        used = tuple(
            share - freed.get(gpu.uuid, NOTHING) - freed.get(minor_key(gpu.minor), NOTHING)
            for gpu, share in zip(self._node.gpus, self._node.used, strict=True)
        )
        outcome = place(replace(self._node, used=used), self._demand, self._card_cost)
        return None if isinstance(outcome, Refusal) else outcome


def _worth_sparing(candidate: Candidate) -> tuple[bool, int, int]:
    """Pods under a budget first, then small ones, since sparing those costs the least room."""
    size = sum(share.memory_bytes for _, share in candidate.shares)
    return candidate.budget is None, size, -candidate.priority
