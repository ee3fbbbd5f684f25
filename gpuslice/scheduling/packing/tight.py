"""The default policy: place a pod where it destroys the least GPU that later pods could use.

Costs are in GPUs. They come from tables that are learned from the recent workload.
"""

from copy import copy

import numpy as np

from gpuslice.domain.demand import Demand
from gpuslice.domain.inventory import Gpu
from gpuslice.scheduling.packing.levels import IDLE, PART_LEFT, CardPrices, Floats, Ints
from gpuslice.scheduling.packing.remainders import nominal_worth, usable_worth
from gpuslice.scheduling.packing.replicas import (
    FIRM_SURCHARGE,
    SLIGHT_SURCHARGE,
    SPARE_WHILE_FREE,
    cards_among,
)
from gpuslice.scheduling.packing.room import Room
from gpuslice.scheduling.packing.scarcity import SCARCE_PRICE, Scarcity
from gpuslice.scheduling.packing.stranding import Stranding
from gpuslice.scheduling.packing.table import NodeTable
from gpuslice.scheduling.packing.workload import Workload

# Many cards with the same remainder compete for the few pods that fit it.
CROWDING_WEIGHT = 0.15
# A node's last GPUs are what makes its spare CPU and RAM of use to anyone.
KEEP_ALIVE_WEIGHT = 0.2
KEEP_ALIVE_GPUS = 1.5
# Keep-alive has its full weight once the workload would strand this part of an empty cluster.
_HOST_BOUND = 0.03
# Where cards run out before CPU and RAM do, a node that few pods hold is the likeliest to come
# free. So a node costs this much for each GPU that it has left, and less the more pods it has.
EMPTINESS_WEIGHT, COMPANY_WEIGHT = 0.04, 0.03
# Crowding then counts less by this part, since it would send shares to emptier nodes.
_LESS_CROWDING = 0.25
# Decides between equal costs, as when nothing is learned yet, in favour of the fuller card.
_TIE_BREAK = 1e-5
_RELEARN_EVERY = 1_024
# Prices follow the cluster once this part of its nodes may have changed.
_REPRICE_AFTER = 1 / 32

_NO_CARD = Gpu(uuid="", minor=0, memory_bytes=0)


class Tight:
    def __init__(self, table: NodeTable) -> None:
        self.workload = Workload()
        self._table = table
        self._layout_version = -1
        self._scale: tuple[Gpu, int, tuple[int, ...]] | None = None
        self._relearn_at = 0
        self._reprice_at = 0

    def fork(self, table: NodeTable) -> "Tight":
        """For a copy of the table. It keeps what has been learned, and learns no more."""
        other = copy(self)
        other._table, other.workload = table, copy(self.workload)
        if self._scale:
            other._scarcity, other._room = copy(self._scarcity), self._room.fork(table)
        return other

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
        opened = ((before == IDLE) & (after != IDLE)).sum(axis=0)
        cost += self._room.costs(columns, table.idle_cards.take(columns) - opened, host_after)
        cost += (_TIE_BREAK + EMPTINESS_WEIGHT * self._draining) * usable
        if self._draining and demand.containers:
            cost -= COMPANY_WEIGHT * self._draining * np.log1p(table.occupants.take(columns))
        return cost

    def replica_surcharges(self, demand: Demand, columns: Ints) -> Floats:
        """What each card of these nodes costs more, to keep the pod away from its replicas."""
        self._refresh()
        shared = cards_among(self._table, demand.replica_cards, columns)
        if not self.has_idle_cards_to_spare():
            return np.where(shared, SLIGHT_SURCHARGE, 0.0)
        needed = self._room.needs_every_card(columns)
        needed |= self._scarcity.model_prices.take(columns) > SCARCE_PRICE
        # These cost as much more as a replica's card, so that the pod is not driven onto them.
        kept = needed & (self._table.level.take(columns, axis=1) == IDLE)
        surcharges: Floats = SLIGHT_SURCHARGE * shared + FIRM_SURCHARGE * (shared | kept)
        return surcharges

    def has_idle_cards_to_spare(self) -> bool:
        """Whether, with one less, they still cover the large pods' part of all that is free."""
        self._refresh()
        table = self._table
        free = float((table.crowd * self._nominal).sum())
        quiet = free >= SPARE_WHILE_FREE * int(table.serving_cards.sum())
        return quiet and int(table.crowd[IDLE]) - 1 >= self._large_part * free

    def _risk(self, usable: Floats, host_free: Ints) -> Floats:
        alive = self._keep_alive * np.minimum(usable, KEEP_ALIVE_GPUS)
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
            self._room = Room(self._sample, table, self._departed)
            host_bound = self._host_bound()
            # Cards kept back on many nodes help where CPU or RAM runs short, and no pod frees any.
            self._keep_alive = KEEP_ALIVE_WEIGHT * host_bound * (1 - self._departed)
            self._draining = (1 - host_bound) * self._departed
        elif table.version >= self._reprice_at:
            self._scarcity.reprice(table)
            self._room.reprice()
        else:
            return
        self._reprice_cards()
        self._reprice_at = table.version + max(1, int(len(table.nodes) * _REPRICE_AFTER))

    def _relearn(self, card: Gpu, most_gpus: int, largest_host: tuple[int, ...]) -> None:
        self._sample = self.workload.sample(card)
        self._departed = self._part_departed()
        self._usable = usable_worth(self._sample, self._departed)
        self._nominal = nominal_worth(self._sample.core_weight)
        self._waste = self._nominal - self._usable
        self._waste_and_ties = self._waste + _TIE_BREAK * PART_LEFT
        # Replicas that could share a card leave half of it or more, which these may not fit.
        self._large_part = self._sample.part(
            np.maximum(self._sample.core, self._sample.memory) > 50
        )
        self._stranding = Stranding(self._sample, most_gpus, np.array(largest_host))

    def _part_departed(self) -> float:
        """Of all the volume seen, what the cluster could not hold at once."""
        volume = self._sample.volume
        seen = float(volume.sum()) * self.workload.seen / max(len(volume), 1)
        return max(0.0, 1 - int(self._table.serving_cards.sum()) / seen) if seen else 0.0

    def _host_bound(self) -> float:
        """From 0 where CPU and RAM are plentiful, to 1 where they run out before the cards do."""
        cards = self._table.serving_cards.astype(np.float64)
        stranded = self._stranding(cards, self._table.host_limit()).sum() / max(cards.sum(), 1)
        return min(float(stranded) / _HOST_BOUND, 1.0)

    def _reprice_cards(self) -> None:
        crowd = self._table.crowd[:IDLE]
        levels = np.flatnonzero(crowd != 0)
        weight = CROWDING_WEIGHT * (1 - _LESS_CROWDING * self._draining)
        crowding = weight * self._usable[levels] * np.log1p(crowd[levels])
        self._burden, after = self._waste.copy(), self._waste_and_ties.copy()
        self._burden[levels] += crowding
        after[levels] += crowding
        self._card_prices = CardPrices(self._burden, after)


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
