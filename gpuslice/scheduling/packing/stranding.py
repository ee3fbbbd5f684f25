"""How many of a node's GPUs will be left without the CPU or RAM to use them."""

import numpy as np

from gpuslice.scheduling.packing.levels import Floats, Ints, Mask
from gpuslice.scheduling.packing.workload import Sample

# GPUs are counted in quarters, and CPU and RAM in this many steps up to the largest node's.
_QUARTERS = 4
_STEPS = 256
_WIDTH = _STEPS + 2
# Larger nodes are read as smaller ones of the same proportions.
_MAX_GPUS = 16


class Stranding:
    def __init__(self, sample: Sample, most_gpus: int, largest_host: Ints) -> None:
        self._gpus = min(most_gpus, _MAX_GPUS)
        self._oversized = most_gpus > _MAX_GPUS
        self._per_step = _STEPS / np.maximum(largest_host, 1)
        share = sample.volume / sample.count
        rounded = np.maximum(np.ceil(share * _QUARTERS - 0.5 - 1e-9), 1).astype(np.int64)
        quarters = sample.count * np.where(share > 0.75, _QUARTERS, rounded)
        steps = np.rint(sample.host * self._per_step[:, None]).clip(0, _WIDTH).astype(np.int64)
        # A resource that no node reports strands nothing.
        steps *= (largest_host > 0)[:, None]
        rows = self._gpus * _QUARTERS + 2
        self._tables = [_table(quarters, each, sample.count > 1, rows).ravel() for each in steps]

    def __call__(self, gpus: Floats, host_free: Ints) -> Floats:
        """The expected loss, in GPUs, for nodes with this much usable GPU and free CPU and RAM."""
        scale = np.maximum(gpus / self._gpus, 1.0) if self._oversized else 1.0
        height = gpus * (_QUARTERS / scale)
        row = height.astype(np.int64)
        up = height - row
        row *= _WIDTH
        losses = []
        for table, free, per_step in zip(self._tables, host_free, self._per_step, strict=True):
            position = np.minimum(free * (per_step / scale), _STEPS)
            cell = position.astype(np.int64)
            right = position - cell
            cell += row
            low, high = table.take(cell), table[_WIDTH:].take(cell)
            low += right * (table[1:].take(cell) - low)
            high += right * (table[_WIDTH + 1 :].take(cell) - high)
            losses.append(low + up * (high - low))
        worst: Floats = np.maximum(*losses) * scale
        return worst


def _table(quarters: Ints, steps: Ints, several_cards: Mask, rows: int) -> Floats:
    """The expected loss by quarters of GPU and steps of one resource.

    The node draws two pods. If neither fits, its GPUs are stranded; else it takes one and goes on.
    """
    sizes = []
    for key in np.unique(quarters * 2 + several_cards).tolist():
        size, rigid = divmod(key, 2)
        sizes.append((size, rigid, np.bincount(steps[quarters * 2 + several_cards == key])))
    table = np.zeros((rows, _WIDTH))
    for row in range(1, rows):
        drawn, onward = np.zeros(_WIDTH + 1), np.zeros(_WIDTH)
        for size, rigid, counts in sizes:
            if size <= row:
                onward += np.convolve(table[row - size], counts)[:_WIDTH]
                drawn[: len(counts)] += counts
            elif not rigid:
                # A smaller pod of the same proportions takes what is left.
                drawn += np.bincount(-(-np.arange(len(counts)) * row // size), counts, _WIDTH + 1)
        if drawn.any():
            fitting = drawn.cumsum()[:_WIDTH]
            neither = (1 - fitting / drawn.sum()) ** 2
            table[row] = neither * row / _QUARTERS + (1 - neither) * onward / np.maximum(fitting, 1)
    return table
