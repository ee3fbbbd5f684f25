"""What has been worked out for recent pods. Only the nodes that have changed are done again."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from cachetools import LRUCache

from gpuslice.domain.demand import CardFilter, Demand
from gpuslice.domain.request import GpuRequest
from gpuslice.scheduling.packing.levels import CardPrices, Floats, Ints
from gpuslice.scheduling.packing.screening import Screening, rescreen, screen
from gpuslice.scheduling.packing.table import NodeTable

_REMEMBERED = 32


@dataclass(slots=True)
class _Screened:
    screening: Screening
    # Those of the table.
    layout_version: int
    version: int


class Recall:
    def __init__(self, table: NodeTable) -> None:
        self._table = table
        self._screened = LRUCache[tuple[GpuRequest, CardFilter], _Screened](_REMEMBERED)
        # By these prices: what each node costs, and its `changed_at` then.
        self._prices: CardPrices | None = None
        self._costs = LRUCache[Demand, tuple[Floats, Ints]](_REMEMBERED)

    def screening(self, request: GpuRequest, cards: CardFilter) -> Screening:
        """Valid until the table changes."""
        table, known = self._table, self._screened.get((request, cards))
        if known is None or known.layout_version != table.layout_version:
            screening = screen(table, request, cards)
            known = _Screened(screening, table.layout_version, table.version)
            self._screened[request, cards] = known
        elif known.version != table.version:
            rescreen(table, known.screening, (table.changed_at > known.version).nonzero()[0])
            known.version = table.version
        return known.screening

    def costs(
        self, demand: Demand, prices: CardPrices, columns: Ints, work_out: Callable[[Ints], Floats]
    ) -> Floats:
        """For costs that depend on nothing but the pod, the node and the `prices` of the moment."""
        changed_at = self._table.changed_at
        if prices is not self._prices:
            self._prices = prices
            self._costs.clear()
        if demand not in self._costs:
            self._costs[demand] = np.empty(len(changed_at)), np.full(len(changed_at), -1)
        costs, known_at = self._costs[demand]
        if (stale := columns.compress((known_at != changed_at).take(columns))).size:
            costs[stale], known_at[stale] = work_out(stale), changed_at.take(stale)
        return costs.take(columns)
