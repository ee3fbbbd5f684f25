"""Whether some room is too little for every GPU pod, without trying each pod on each card."""

from collections.abc import Collection

import numpy as np
from numpy.typing import NDArray

from gpuslice.domain.inventory import Gpu, Share
from gpuslice.domain.request import GpuRequest

# One card's part of a request, and the pod's millicores and RAM.
Size = tuple[GpuRequest, int, int]


class PodSizes:
    def __init__(self, sizes: Collection[Size]) -> None:
        self._any = bool(sizes)
        # A ratio and bytes compare only on a given card, so each kind has its own smallest.
        self._by_ratio = _smallest(
            [(r.memory_ratio, r.core, *host) for r, *host in sizes if not r.memory_bytes]
        )
        self._by_bytes = _smallest(
            [(r.memory_bytes, r.core, *host) for r, *host in sizes if r.memory_bytes]
        )

    def all_exceed(self, gpu: Gpu, free: Share, cpu_millis: int, ram_bytes: int) -> bool:
        """For a card of known size with a free slot. False where there is no pod to judge by."""
        # The largest ratio whose bytes, rounded down, still fit.
        ratio = (100 * free.memory_bytes + 99) // gpu.memory_bytes
        return self._any and not any(
            (smallest <= np.array([[memory], [free.core], [cpu_millis], [ram_bytes]])).all(0).any()
            for smallest, memory in ((self._by_ratio, ratio), (self._by_bytes, free.memory_bytes))
            if smallest.size
        )


def _smallest(sizes: list[tuple[int, ...]]) -> NDArray[np.int64]:
    """A column for each size that no other undercuts in all four amounts."""
    left, kept = np.array(sorted(sizes), np.int64).reshape(-1, 4).T, []
    while left.size:
        kept.append(left[:, 0].tolist())
        left = left.compress((left < left[:, :1]).any(0), axis=1)
    return np.array(kept, np.int64).reshape(-1, 4).T.copy()
