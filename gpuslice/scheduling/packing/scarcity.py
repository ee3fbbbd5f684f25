"""What it costs to use up what some pods cannot do without: rare models, and room for many GPUs."""

import numpy as np

from gpuslice.scheduling.packing.levels import IDLE, Floats, Ints, Mask
from gpuslice.scheduling.packing.table import NodeTable
from gpuslice.scheduling.packing.workload import Sample

MODEL_WEIGHT = 2.0
ROOM_WEIGHT = 0.2
SAFETY_DEVIATIONS = 1.5
_MAX_LARGE_SHAPES = 16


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
        volumes = np.bincount(which, sample.volume[large])
        common = volumes.argsort(kind="stable")[-_MAX_LARGE_SHAPES:]
        # The largest pods are the rarest, so one is expected before any has been seen.
        giant = _nearly_the_largest_node(table)
        volumes = np.append(volumes[common], giant[0])
        self._shapes: Ints = np.column_stack([shapes[:, common], giant])[:, :, None]
        self._shape_parts: Floats = volumes / max(sample.volume.sum() + giant[0], 1)
        self.reprice(table)

    def reprice(self, table: NodeTable) -> None:
        room = np.vstack([table.idle_cards, table.host_free])
        hosts = self._hosts(room).sum(axis=1)
        expected = self._shape_parts * table.idle_cards.sum()
        # Rare pods come in uncertain numbers, so a margin is kept above their mean.
        margin = SAFETY_DEVIATIONS * np.sqrt(expected * self._shapes[0, :, 0])
        self._shape_prices = (expected + margin) / np.maximum(hosts, 1)
        # The price of one GPU on each node.
        self.model_prices: Floats = np.zeros(len(table.gate))
        if self._confined.size:
            idle = np.bincount(table.kind[table.level == IDLE], minlength=len(table.kinds))
            pressure = (self._confined * idle.sum() / (1 + self._accepts @ idle)) @ self._accepts
            by_kind = MODEL_WEIGHT * np.minimum(pressure, 1.0) ** 2
            cards = np.maximum((table.kind > 0).sum(axis=0), 1)
            self.model_prices = by_kind.take(table.kind).sum(axis=0) / cards

    def room_costs(self, before: Ints, after: Ints) -> Floats:
        """The price of the multi-GPU pods that each node can no longer host.

        The rows of `before` and `after` are idle cards, free CPU and free RAM.
        """
        costs = np.zeros(before.shape[1])
        roomy = np.flatnonzero(before[0] > 1)
        before, after = before.take(roomy, axis=1), after.take(roomy, axis=1)
        lost = np.einsum("i,ij", self._shape_prices, self._hosts(before) ^ self._hosts(after))
        costs[roomy] = np.minimum(before[0], ROOM_WEIGHT * lost)
        return costs

    def _hosts(self, room: Ints) -> Mask:
        cards, cpu, ram = self._shapes
        hosts: Mask = (cards <= room[0]) & (cpu <= room[1]) & (ram <= room[2])
        return hosts


def _nearly_the_largest_node(table: NodeTable) -> Ints:
    sizes = np.vstack([table.serving_cards, table.host_size])
    largest: Ints = sizes[:, np.lexsort(sizes[::-1])[-1]]
    largest[1:] -= largest[1:] // 8
    return largest
