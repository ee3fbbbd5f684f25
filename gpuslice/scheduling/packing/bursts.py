"""Keeping pods off the cards where they, or those already there, could not reach their limits.

Contended memory costs as much as stranded memory. While cards are to spare, it outweighs packing.
"""

import numpy as np

from gpuslice.domain.demand import Demand
from gpuslice.domain.inventory import Gpu, Share
from gpuslice.domain.node_state import NodeState
from gpuslice.scheduling.packing.levels import Floats, Ints
from gpuslice.scheduling.packing.replicas import FIRM_SURCHARGE
from gpuslice.scheduling.packing.screening import Screening
from gpuslice.scheduling.packing.table import NodeTable


def surcharges(
    table: NodeTable, columns: Ints, demand: Demand, screening: Screening, *, firm: bool
) -> Floats:
    """What each card of these nodes costs more, for a pod of one container."""
    kinds, limit = table.kind.take(columns, axis=1), demand.memory_limit
    most = np.array([limit.on(it.memory_bytes) if it and limit else 0 for it in table.kinds])
    wanted = np.maximum(most, screening.share_by_kind[1]).take(kinds)
    unclaimed = table.ungranted_memory.take(columns, axis=1) - table.headroom.take(columns, axis=1)
    return _price(wanted, unclaimed, table.capacity[1].take(columns, axis=1), firm)


def surcharge(
    node: NodeState, demand: Demand, gpu: Gpu, free: Share, share: Share, *, firm: bool
) -> float:
    limit = demand.memory_limit
    wanted = max(limit.on(gpu.memory_bytes) if limit else 0, share.memory_bytes)
    unclaimed = free.memory_bytes + gpu.unmanaged_bytes - node.headroom.get(gpu.uuid, 0)
    return float(_price(wanted, unclaimed, gpu.capacity.memory_bytes, firm))


def _price(wanted: Ints | int, unclaimed: Ints | int, size: Ints | int, firm: bool) -> Floats:
    contended = np.maximum(wanted - np.maximum(unclaimed, 0), 0)
    price: Floats = FIRM_SURCHARGE * firm * (contended > 0) + contended / np.maximum(size, 1)
    return price
