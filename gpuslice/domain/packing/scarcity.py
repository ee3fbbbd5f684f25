"""What it costs to use up what some pods cannot do without: rare models, and room for many GPUs."""

import numpy as np

from gpuslice.domain.packing.levels import IDLE, Floats, Ints, Mask
from gpuslice.domain.packing.table import NodeTable
from gpuslice.domain.packing.workload import Sample

MODEL_WEIGHT = 2.0
OPENING_WEIGHT = 0.3
SIZE_WEIGHT = 0.03
_MAX_LARGE_SHAPES = 32
# DaemonSets run on every node, which is empty all the same.
_MOSTLY_FREE = 0.9


class Scarcity:
    """Both prices compare how much of the workload needs a thing with how much of it is left."""

    def __init__(self, sample: Sample, table: NodeTable) -> None:
        self._confined = np.array([part for _, part in sample.confined])
        self._accepts = np.array(
            [
                [gpu is not None and each.accepts(gpu.model) for gpu in table.kinds]
                for each, _ in sample.confined
            ],
            np.float64,
        ).reshape(-1, len(table.kinds))
        large = sample.count > 1
        needs = np.vstack([sample.count[large], sample.host[:, large]])
        shapes, which = np.unique(needs, axis=1, return_inverse=True)
        parts = np.bincount(which, sample.volume[large]) / sample.volume.sum()
        common = parts.argsort(kind="stable")[-_MAX_LARGE_SHAPES:]
        self._shapes: Ints = shapes[:, common, None]
        self._shape_parts: Floats = parts[common]

    def model_prices(self, table: NodeTable) -> Floats:
        """The price of one GPU on each node."""
        if not self._confined.size:
            return np.zeros(len(table.gate))
        idle = np.bincount(table.kind[table.level == IDLE], minlength=len(table.kinds))
        pressure = (self._confined * idle.sum() / (1 + self._accepts @ idle)) @ self._accepts
        by_kind = MODEL_WEIGHT * np.minimum(pressure, 1.0) ** 2
        prices: Floats = by_kind.take(table.kind).sum(axis=0)
        prices /= np.maximum((table.kind > 0).sum(axis=0), 1)
        return prices

    def opening_prices(self, table: NodeTable) -> Floats:
        """The price of being the first pod on each node, were it empty."""
        cards, size = table.serving_cards, table.host_size
        empty = np.flatnonzero(is_empty(table))
        room = np.vstack([cards, table.host_free])[:, None, empty]
        hosts = (self._shapes <= room).all(axis=0)
        wanted = self._shape_parts * table.idle_cards.sum() / np.maximum(hosts.sum(axis=1), 1)
        prices: Floats = SIZE_WEIGHT * cards / max(cards.max(), 1) * size[0] / max(size[0].max(), 1)
        prices[empty] += OPENING_WEIGHT * np.minimum(cards[empty], wanted @ hosts)
        return prices


def is_empty(table: NodeTable) -> Mask:
    untouched: Mask = table.idle_cards == table.serving_cards
    untouched &= table.host_free[0] >= _MOSTLY_FREE * table.host_size[0]
    return untouched
