"""Divides each container's tokens between CPU and GPU. No I/O and no clock.

A budget pays first for the CPU floor and for as much of the requested GPU share as is wanted.
The rest follows the load. More than the requested share is lent only from what others leave idle.
"""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import TypeVar

from gpuslice.domain.tokens import FLOOR_PERCENT, guaranteed_percent

K = TypeVar("K", bound=Hashable)


@dataclass(frozen=True, slots=True)
class Split:
    cpu: int
    """Percent of one core."""
    gpu: int
    """Percent of each of its cards."""


@dataclass(frozen=True, slots=True)
class Consumer:
    tokens: int
    cards: tuple[str, ...] = ()
    core: int = 0
    last: Split | None = None
    cpu_use: float = 0
    gpu_use: float | None = None
    """Of its busiest card. None where that is not known."""

    @property
    def guarantee(self) -> int:
        return guaranteed_percent(self.core) if self.cards else 0

    @property
    def gpu_wish(self) -> int:
        if self.gpu_use is None:
            return self.guarantee
        wish = max(min(FLOOR_PERCENT, self.guarantee), min(100, _with_headroom(self.gpu_use)))
        # Use near the limit hides how much is wanted, so the whole share comes back at once.
        pressed = self.last is not None and self.gpu_use >= 0.8 * self.last.gpu
        return max(wish, self.guarantee) if pressed else wish


def opening(consumer: Consumer, weight: int) -> Split:
    """Before anything is measured, and whenever nothing is."""
    cpu = consumer.tokens - weight * len(consumer.cards) * consumer.guarantee
    return Split(max(FLOOR_PERCENT, cpu), consumer.guarantee)


def divide(
    consumers: Mapping[K, Consumer], other_use: Mapping[str, int], weight: int
) -> dict[K, Split]:
    """`other_use` is, by card, the compute used by everything that has no tokens."""
    idle = {card: 100 - (_with_headroom(use) if use else 0) for card, use in other_use.items()}
    asked: dict[str, int] = {}
    for consumer in consumers.values():
        for card in consumer.cards:
            idle[card] = idle.get(card, 100) - min(consumer.gpu_wish, consumer.guarantee)
            asked[card] = asked.get(card, 0) + _excess(consumer)

    def loan(consumer: Consumer) -> int:
        excess = _excess(consumer)
        parts = (excess * max(0, idle[card]) // max(1, asked[card]) for card in consumer.cards)
        return min(excess, min(parts, default=0))

    return {key: _split(consumer, loan(consumer), weight) for key, consumer in consumers.items()}


def _excess(consumer: Consumer) -> int:
    return max(0, consumer.gpu_wish - consumer.guarantee)


def _with_headroom(use: float) -> int:
    return int(use * 1.25) + 5


def _split(consumer: Consumer, loan: int, weight: int) -> Split:
    if not consumer.cards:
        return opening(consumer, weight)
    price = weight * len(consumer.cards)
    gpu = min(consumer.gpu_wish, consumer.guarantee)
    left = max(0, consumer.tokens - FLOOR_PERCENT - price * gpu)
    cpu_wish = max(0, _with_headroom(consumer.cpu_use) - FLOOR_PERCENT)
    wished = cpu_wish + price * loan
    if wished > left:
        # Each side is due half, and gets what the other does not want.
        gpu += min(loan, max(left - cpu_wish, left // 2) // price)
    else:
        # What nothing wants goes back to the requested share first.
        gpu += loan + min(consumer.guarantee - gpu, (left - wished) // price)
    return Split(max(FLOOR_PERCENT, consumer.tokens - price * gpu), gpu)
