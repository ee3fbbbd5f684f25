"""What a node's idle cards are worth to the pods that need several at once.

While a cluster fills, no idle card is worth less than the one before it, so small pods take the
exact fit and leave the emptier nodes alone. Once pods come and go, what counts is how many large
pods a node has seats for, so a small pod takes the card that is left over beside those seats.
"""

from copy import copy
from typing import NamedTuple

import numpy as np

from gpuslice.scheduling.packing.levels import Floats, Ints, Mask
from gpuslice.scheduling.packing.table import NodeTable
from gpuslice.scheduling.packing.workload import Sample

ROOM_WEIGHT = 0.21
# More of it where pods leave, since room that is kept then serves one large pod after another.
DEPARTURE_WEIGHT = 0.6
SAFETY_DEVIATIONS = 1.5
# Each of these is for a cluster that fills, and for one whose pods have all been replaced.
# Each card that a node lacks for a pod leaves it this part of its worth, since pods leave.
ONE_CARD_SHORT = 0.3, 0.5
# What each card beyond the first seat adds, and each further seat.
ONE_CARD_MORE, ONE_SEAT_MORE = (0.7, 0.1), (0.0, 1.0)
_MAX_SHAPES = 16


class _Prices(NamedTuple):
    # The shapes that have no seat to spare.
    short: Mask
    # Of each number of idle cards.
    worth: Floats


class Room:
    """Valid until the table's layout changes. Its arrays have a row for each shape of pod."""

    def __init__(self, sample: Sample, table: NodeTable, departed: float) -> None:
        self._table = table
        self._weight = ROOM_WEIGHT + DEPARTURE_WEIGHT * departed
        shapes, self._parts = _common_shapes(sample, table)
        self._cards: Ints = shapes[0]
        self._cards_per_unit = (self._cards / np.maximum(shapes[1:], 1e-9))[:, :, None]
        cards = self._cards[:, None]
        at_most = self._cards_for(table.serving_cards, table.host_limit())
        self._suits: Mask = at_most >= cards
        beyond = np.arange(len(table.level) + 1) - cards
        short, card, seat = (
            np.interp(departed, (0, 1), it) for it in (ONE_CARD_SHORT, ONE_CARD_MORE, ONE_SEAT_MORE)
        )
        self._worth_by_cards = np.where(
            beyond < 0, short ** np.abs(beyond), 1 + card * beyond + seat * (beyond // cards)
        )
        self._row_starts = np.arange(len(cards))[:, None] * beyond.shape[1]
        self.reprice()

    def fork(self, table: NodeTable) -> "Room":
        other = copy(self)
        other._table = table
        return other

    def reprice(self) -> None:
        """When the prices are next needed. Those who only choose cards never need them."""
        self._prices: _Prices | None = None

    def _current_prices(self) -> _Prices:
        if self._prices:
            return self._prices
        table = self._table
        offered = self._cards_for(table.idle_cards, table.host_free)
        seats = self._seats(offered).sum(axis=1)
        expected = self._parts * table.idle_cards.sum()
        # Rare pods come in uncertain numbers, so a margin is kept above their mean.
        wanted = expected + SAFETY_DEVIATIONS * np.sqrt(expected * self._cards)
        short = wanted > (seats - 1) * self._cards
        prices = self._weight * wanted / np.maximum(seats, 1)
        self._prices = _Prices(short, prices[:, None] * self._worth_by_cards)
        return self._prices

    def costs(self, columns: Ints, idle_after: Ints, host_after: Ints) -> Floats:
        """The worth that each node loses if it is left with these idle cards, CPU and RAM."""
        table, costs = self._table, np.zeros(len(columns))
        some = np.flatnonzero(table.idle_cards.take(columns))
        columns = columns.take(some)
        # Before and after, in one call.
        idle = np.concatenate([table.idle_cards.take(columns), idle_after.take(some)])
        host = np.hstack([table.host_free.take(columns, axis=1), host_after.take(some, axis=1)])
        suits = self._suits.take(np.concatenate([columns, columns]), axis=1)
        worth = self._worth_of(self._cards_for(idle, host), suits)
        costs[some] = worth[: len(some)] - worth[len(some) :]
        return costs

    def needs_every_card(self, columns: Ints) -> Mask:
        """Where one idle card less costs a seat of a shape that has none to spare."""
        idle, short = self._table.idle_cards.take(columns), self._current_prices().short
        offered = self._cards_for(idle, self._table.host_free.take(columns, axis=1), short)
        exact = (offered == idle) & (offered % self._cards[short, None] == 0)
        needed: Mask = np.logical_or.reduce(exact)
        return needed

    def _cards_for(self, idle: Ints, host: Ints, shapes: Mask | slice = slice(None)) -> Ints:
        """How many idle cards have the CPU and RAM that each shape asks for with a card."""
        # The half keeps an exact fit from being rounded down.
        cpu, ram = host + 0.5
        by_cpu, by_ram = self._cards_per_unit[:, shapes]
        cards = by_cpu * cpu
        np.minimum(cards, by_ram * ram, out=cards)
        np.minimum(cards, idle.astype(np.float64), out=cards)
        whole: Ints = cards.astype(np.int64)
        return whole

    def _seats(self, offered: Ints) -> Ints:
        # Row by row, as numpy divides by one number several times faster than by an array.
        rows = [row // cards for row, cards in zip(offered, self._cards.tolist(), strict=True)]
        return np.array(rows, np.int64).reshape(offered.shape)

    def _worth_of(self, offered: Ints, suits: Mask) -> Floats:
        cells = offered * suits
        cells += self._row_starts
        worth: Floats = self._current_prices().worth.take(cells).sum(axis=0)
        return worth


def _common_shapes(sample: Sample, table: NodeTable) -> tuple[Ints, Floats]:
    """The cards, CPU and RAM of multi-GPU pods, a row each, and their parts of the workload."""
    large = sample.count > 1
    needs = np.vstack([sample.count[large], sample.host[:, large]])
    shapes, which = np.unique(needs, axis=1, return_inverse=True)
    volumes = np.bincount(which, sample.volume[large])
    common = volumes.argsort(kind="stable")[-_MAX_SHAPES:]
    shapes, volumes = shapes[:, common], volumes[common]
    # The largest pods are the rarest, so one is expected before any has been seen.
    giant = _nearly_the_largest_node(table)
    if giant[0] > 1:
        shapes, volumes = np.column_stack([shapes, giant]), np.append(volumes, giant[0])
    return shapes, volumes / max(sample.volume.sum() + giant[0], 1)


def _nearly_the_largest_node(table: NodeTable) -> Ints:
    sizes = np.vstack([table.serving_cards, table.host_size])
    largest: Ints = sizes[:, np.lexsort(sizes[::-1])[-1]]
    largest[1:] -= largest[1:] // 8
    return largest
