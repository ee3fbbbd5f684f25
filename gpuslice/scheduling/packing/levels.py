"""What is left of a card, as a cell of a grid: whole percents of compute by those of memory.

A card policy is then a table over that grid, which serves one card and 40,000 alike.
"""

from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from gpuslice.domain.inventory import Gpu, Share

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]

SIDE = 101
LEVELS = SIDE * SIDE
FULL, IDLE = 0, LEVELS - 1
MEMORY_LEFT, CORE_LEFT = (part / 100 for part in np.divmod(np.arange(LEVELS), SIDE))
PART_LEFT = (MEMORY_LEFT + CORE_LEFT) / 2

_Amount = TypeVar("_Amount", int, Ints)


def percent_left(free: _Amount, capacity: _Amount) -> _Amount:
    # Counted from what is used, so that a card of unknown size is whole until it is taken.
    percent: _Amount = 100 + (free - capacity) * 100 // (capacity + (capacity == 0))
    return percent


def level_of(gpu: Gpu, free: Share) -> int:
    if not gpu.in_service or free.slots <= 0 or free.core < 0 or free.memory_bytes < 0:
        return FULL
    capacity = gpu.capacity
    memory = percent_left(free.memory_bytes, capacity.memory_bytes)
    return memory * SIDE + percent_left(free.core, capacity.core)


@dataclass(frozen=True, slots=True)
class CardPrices:
    """Taking a card from one level to another costs `after[new] - before[old]`."""

    before: Floats
    after: Floats

    def __call__(self, gpu: Gpu, free: Share, share: Share) -> float:
        return float(self.after[level_of(gpu, free - share)] - self.before[level_of(gpu, free)])


TIGHTEST = CardPrices(before=np.zeros(LEVELS), after=PART_LEFT)
ROOMIEST = CardPrices(before=np.zeros(LEVELS), after=-PART_LEFT)
