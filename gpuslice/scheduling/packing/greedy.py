"""The first try of `placement.place`, on many nodes at once: each container on its cheapest cards.

Where this succeeds, so does `place`. Where it fails for several containers, `place` may still
succeed by backtracking.
"""

from collections.abc import Sequence

import numpy as np

from gpuslice.domain.demand import Demand, Role
from gpuslice.domain.placement import search_order
from gpuslice.scheduling.packing.levels import SIDE, CardPrices, Floats, Ints, Mask, percent_left
from gpuslice.scheduling.packing.screening import Screening, of_cards
from gpuslice.scheduling.packing.table import NodeTable

# Above any real cost. Adding it is quicker than a masked assignment.
_BARRED = 1e6
# An init container goes to the cards that its pod holds anyway.
_NOT_HELD = 1e3


def try_alone(
    table: NodeTable,
    columns: Ints,
    screening: Screening,
    prices: CardPrices,
    surcharges: Floats | None = None,
) -> tuple[Ints, Ints]:
    """The rows of one container's cards, and their levels after it, on nodes that it fits."""
    fits = screening.fits.take(columns, axis=1)
    places = np.flatnonzero(fits)
    cards = (np.arange(len(fits))[:, None] * len(table.gate) + columns).take(places)
    kinds = table.kind.take(cards)
    left = [
        free.take(cards) - of_cards(kinds, amounts)
        for free, amounts in zip(table.free, screening.share_by_kind, strict=True)
    ]
    levels = _levels(left, [capacity.take(cards) for capacity in table.capacity])
    cost, after = np.full(fits.shape, _BARRED), np.empty(fits.shape, np.int64)
    cost.put(places, prices.after.take(levels) - prices.before.take(table.level.take(cards)))
    after.put(places, levels)
    chosen = _cheapest(cost if surcharges is None else cost + surcharges, screening.count)
    return chosen, after.take(chosen * len(columns) + np.arange(len(columns)))


class GreedyFit:
    def __init__(
        self,
        table: NodeTable,
        columns: Ints,
        demand: Demand,
        screenings: Sequence[Screening],
        prices: CardPrices,
    ) -> None:
        self._demand = demand
        self._prices = prices
        self._counts = [each.count for each in screenings]
        self._level = table.level.take(columns, axis=1)
        self._free = table.free.take(columns, axis=2)
        self._capacity = table.capacity.take(columns, axis=2)
        self._fits = [each.fits.take(columns, axis=1) for each in screenings]
        self._kind = table.kind.take(columns, axis=1)
        self._shares = [each.share_by_kind for each in screenings]
        self._groups = [np.ones_like(self._level, np.bool_)]
        if demand.scope:
            group = table.group[demand.scope].take(columns, axis=1)
            self._groups = [group == number for number in range(group.max(initial=0) + 1)]

    def run(self) -> tuple[Mask, Ints]:
        """Where the pod fitted, and the levels of those nodes' cards after it."""
        placed = np.zeros(self._level.shape[1], np.bool_)
        after, least = self._level, np.full(len(placed), np.inf)
        for group in self._groups:
            fitted, taken = self._within(group)
            level = np.where(taken[2], _levels(self._free - taken, self._capacity), self._level)
            cost = (_cost(self._prices, self._level, level, True) * (taken[2] > 0)).sum(axis=0)
            better = fitted & (cost < least)
            after, least = np.where(better, level, after), np.where(better, cost, least)
            placed |= fitted
        return placed, after

    def may_fit(self) -> Mask:
        """False where the containers cannot fit, however they are arranged."""
        possible = np.zeros(self._level.shape[1], np.bool_)
        for group in self._groups:
            enough = np.ones_like(possible)
            for fits, count in zip(self._fits, self._counts, strict=True):
                enough &= (fits & group).sum(axis=0) >= count
            needed, usable = np.zeros_like(self._free[:, 0]), np.zeros_like(group)
            least = np.full_like(self._free, np.iinfo(np.int64).max)
            sizes: list[tuple[Ints, int]] = []
            # The largest containers need the room of their cards, with or without the others.
            for index in search_order(self._demand):
                share, fits = self._share(index), self._fits[index] & group
                smallest = np.where(fits, share, share.max()).min(axis=1)
                needed += smallest * self._counts[index]
                usable |= fits
                least = np.where(fits, np.minimum(least, share), least)
                seats = np.where(least > 0, self._free // np.maximum(least, 1), self._free[2])
                enough &= ((self._free * usable).sum(axis=1) >= needed).all(axis=0)
                sizes.append((smallest[1], self._counts[index]))
                enough &= (seats.min(axis=0) * usable).sum(axis=0) >= sum(n for _, n in sizes)
            if sizes:
                # A container of twice the smallest's memory fills two of its seats.
                seat = np.maximum(np.min([size for size, _ in sizes], axis=0), 1)
                filled = sum(size // seat * count for size, count in sizes)
                enough &= (self._free[1] // seat * usable).sum(axis=0) >= filled
            possible |= enough
        return possible

    def _share(self, index: int) -> Ints:
        return self._shares[index].take(self._kind, axis=1)

    def _within(self, group: Mask) -> tuple[Mask, Ints]:
        """Where the pod fits on these cards, and the most that it takes of each."""
        fitted = np.ones(self._level.shape[1], np.bool_)
        lasting = np.zeros_like(self._free)
        chosen: dict[int, Mask] = {}
        for index in search_order(self._demand):
            chosen[index] = self._choose(index, group, lasting, 0.0)
            lasting += self._share(index) * chosen[index]
        peak, sidecars = lasting, np.zeros_like(lasting)
        for index, container in enumerate(self._demand.containers):
            if container.role is Role.INIT:
                chosen[index] = self._choose(index, group, sidecars, _NOT_HELD * (peak[2] == 0))
                peak = np.maximum(peak, sidecars + self._share(index) * chosen[index])
            elif container.role is Role.SIDECAR:
                sidecars += self._share(index) * chosen[index]
            fitted &= chosen[index].sum(axis=0) == self._counts[index]
        return fitted, peak

    def _choose(self, index: int, group: Mask, taken: Ints, surcharge: Floats | float) -> Mask:
        free = self._free - taken
        left = free - self._share(index)
        fits = self._fits[index] & group & (left >= 0).all(axis=0)
        before, after = _levels(free, self._capacity), _levels(left, self._capacity)
        cost = _cost(self._prices, before, after, fits) + surcharge
        chosen = np.zeros_like(fits)
        np.put_along_axis(chosen, _cheapest(cost, self._counts[index]), True, axis=0)
        return chosen & fits


def _levels(free: Ints | Sequence[Ints], capacity: Ints | Sequence[Ints]) -> Ints:
    """As `level_of`, but meaningless for a card that is short of anything."""
    level = percent_left(free[1], capacity[1]) * SIDE + percent_left(free[0], capacity[0])
    levels: Ints = level * (free[2] > 0)
    return levels


def _cost(prices: CardPrices, before: Ints, after: Ints, fits: Mask | bool) -> Floats:
    cost = prices.after.take(after, mode="clip") - prices.before.take(before, mode="clip")
    return cost + _BARRED * np.logical_not(fits)


def _cheapest(cost: Floats, count: int) -> Ints:
    if count == 1:
        # Several times quicker than argmin, which goes down each column in turn.
        from_the_end = np.arange(len(cost), 0, -1, dtype=np.int8)[:, None] * (
            cost == cost.min(axis=0)
        )
        first: Ints = len(cost) - from_the_end.max(axis=0, keepdims=True).astype(np.int64)
        return first
    return cost.argsort(axis=0, kind="stable")[:count]
