"""The cluster's cards summed by model. It uses the arrays, since decisions wait meanwhile."""

from typing import NamedTuple

import numpy as np

from gpuslice.scheduling.packing.table import NodeTable


class ModelTotals(NamedTuple):
    gpus: int
    unhealthy_gpus: int
    # Of the cards that are sold in slices.
    memory_bytes: int
    granted_memory_bytes: int
    core_percent: int
    granted_core_percent: int


class ClusterTotals(NamedTuple):
    by_model: dict[str, ModelTotals]
    # Those whose Device or an allocation is unreadable.
    closed_nodes: int


def totals_of(table: NodeTable) -> ClusterTotals:
    core, memory = table.capacity
    amounts = (
        np.ones_like(core),
        memory,
        memory - table.ungranted_memory.clip(0),
        core,
        core - table.free[0].clip(0),
    )
    sums = np.zeros((len(amounts), len(table.kinds)), np.int64)
    for row, amount in zip(sums, amounts, strict=True):
        np.add.at(row, table.kind.ravel(), amount.ravel())
    by_model: dict[str, list[list[int]]] = {}
    for gpu, (cards, *sold) in zip(table.kinds, sums.T.tolist(), strict=True):
        if gpu and cards:
            kind = [cards, cards * (not gpu.healthy), *(each * gpu.in_service for each in sold)]
            by_model.setdefault(gpu.model, []).append(kind)
    closed = [
        gate.device_unreadable or (gate.allocation_unreadable and gate.has_gpus)
        for gate in table.gates
    ]
    return ClusterTotals(
        {model: ModelTotals(*np.sum(kinds, axis=0).tolist()) for model, kinds in by_model.items()},
        int(np.take(closed, table.gate).sum()),
    )
