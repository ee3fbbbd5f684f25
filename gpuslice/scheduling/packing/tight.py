"""The default policy: place a pod where it destroys the least GPU that later pods could use.

Costs are in GPUs. They come from tables that are learned from the recent workload.
"""

import numpy as np

from gpuslice.domain.demand import Demand
from gpuslice.domain.inventory import Gpu
from gpuslice.scheduling.packing.levels import IDLE, PART_LEFT, CardPrices, Floats, Ints
from gpuslice.scheduling.packing.remainders import nominal_worth, usable_worth
from gpuslice.scheduling.packing.scarcity import Scarcity
from gpuslice.scheduling.packing.stranding import Stranding
from gpuslice.scheduling.packing.table import NodeTable
from gpuslice.scheduling.packing.workload import Workload

# Many cards with the same remainder compete for the few pods that fit it.
CROWDING_WEIGHT = 0.15
# A node's last GPUs are what makes its spare CPU and RAM of use to anyone.
KEEP_ALIVE_WEIGHT = 0.2
KEEP_ALIVE_GPUS = 1.5
# Decides between equal costs, as when nothing is learned yet, in favour of the fuller card.
_TIE_BREAK = 1e-5
_RELEARN_EVERY = 1_024
# Prices follow the cluster once this part of its nodes may have changed.
_REPRICE_AFTER = 1 / 64

_NO_CARD = Gpu(uuid="", minor=0, memory_bytes=0)


class Tight:
    def __init__(self, table: NodeTable) -> None:
        self.workload = Workload()
        self._table = table
        self._layout_version = -1
        self._scale: tuple[Gpu, int, tuple[int, ...]] | None = None
        self._relearn_at = 0
        self._reprice_at = 0.0

    def card_prices(self) -> CardPrices:
        self._refresh()
        return self._card_prices

    def node_costs(self, demand: Demand, columns: Ints, before: Ints, after: Ints) -> Floats:
        """`before` and `after` are the levels of the cards that the pod would use on each node."""
        self._refresh()
        table = self._table
        usable = self._usable.take(table.level.take(columns, axis=1)).sum(axis=0)
        used_up = (self._usable.take(before) - self._usable.take(after)).sum(axis=0)
        host = table.host_free.take(columns, axis=1)
        host_after = np.maximum(host - [[demand.cpu_millis], [demand.ram_bytes]], 0)
        cost: Floats = (self._burden.take(after) - self._burden.take(before)).sum(axis=0)
        # One call for both, as numpy's cost is more by the call than by the node.
        both = np.concatenate([np.maximum(usable - used_up, 0.0), usable])
        risks = self._risk(both, np.concatenate([host_after, host], axis=1))
        cost += risks[: len(columns)] - risks[len(columns) :]
        cost += used_up * self._scarcity.model_prices.take(columns)
        idle = table.idle_cards.take(columns)
        idle_after = idle - ((before == IDLE) & (after != IDLE)).sum(axis=0)
        cost += self._scarcity.room_costs(
            np.vstack([idle, host]), np.vstack([idle_after, host_after])
        )
        cost += _TIE_BREAK * usable
        return cost

    def _risk(self, usable: Floats, host_free: Ints) -> Floats:
        alive = KEEP_ALIVE_WEIGHT * np.minimum(usable, KEEP_ALIVE_GPUS)
        return self._stranding(usable, host_free) - alive

    def _refresh(self) -> None:
        table, seen = self._table, self.workload.seen
        reshaped = table.layout_version != self._layout_version
        if reshaped or seen >= self._relearn_at:
            self._layout_version = table.layout_version
            scale = _scale_of(table)
            if scale != self._scale or seen >= self._relearn_at:
                self._scale = scale
                self._relearn(*scale)
                self._relearn_at = seen + max(1, min(seen, _RELEARN_EVERY))
            self._scarcity = Scarcity(self._sample, table)
        elif table.version >= self._reprice_at:
            self._scarcity.reprice(table)
        else:
            return
        self._reprice_cards()
        self._reprice_at = table.version + max(1, len(table.nodes) * _REPRICE_AFTER)

    def _relearn(self, card: Gpu, most_gpus: int, largest_host: tuple[int, ...]) -> None:
        self._sample = self.workload.sample(card)
        self._usable = usable_worth(self._sample)
        self._waste = nominal_worth(self._sample.core_weight) - self._usable
        self._stranding = Stranding(self._sample, most_gpus, np.array(largest_host))

    def _reprice_cards(self) -> None:
        crowding = self._usable * np.log1p(self._table.crowd)
        crowding[IDLE] = 0.0
        self._burden = self._waste + CROWDING_WEIGHT * crowding
        self._card_prices = CardPrices(self._burden, self._burden + _TIE_BREAK * PART_LEFT)


def _scale_of(table: NodeTable) -> tuple[Gpu, int, tuple[int, ...]]:
    """The commonest card, and the most cards, CPU and RAM on any node with GPUs."""
    counts = np.bincount(table.kind.ravel()).tolist()
    cards = {gpu: count for gpu, count in zip(table.kinds, counts, strict=False) if gpu and count}
    largest = table.host_size[:, table.serving_cards > 0].max(axis=1, initial=0)
    return (
        max(cards, key=lambda gpu: (cards[gpu], gpu.memory_bytes, gpu.core), default=_NO_CARD),
        max(1, int(table.serving_cards.max())),
        tuple(largest.tolist()),
    )
