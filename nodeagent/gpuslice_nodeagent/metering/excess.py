"""How much to keep from new pods for each container that is over its grant. No I/O.

A figure rises at the first reading that exceeds it, and falls only after use has stayed lower.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from math import inf

from msgspec.structs import replace

from gpuslice.domain.inventory import Excess, Gpu
from gpuslice.domain.quantity import MI
from gpuslice_nodeagent.metering.reading import ContainerKey, Reading

_SMALLEST_STEP = 64 * MI
# In grace periods: the longest that a figure waits to fall.
_MOST_PATIENCE = 16
# Of a node's containers. More could make its Device too large to store.
_MOST_NAMED = 128

ExcessByCard = dict[str, tuple[Excess, ...]]


@dataclass(slots=True)
class _Figure:
    shown: int
    patience: int = 1
    fell_at: float = -inf
    # While use is clearly below the figure: since when, and the most that it has been.
    low: tuple[float, int] | None = None

    def update(self, measured: int, now: float, grace: float) -> None:
        if measured > self.shown:
            if self.fell_at > -inf:
                # Use that comes in waves would otherwise rewrite the Device twice for each.
                recurs = now - self.fell_at <= _MOST_PATIENCE * grace
                self.patience = min(2 * self.patience, _MOST_PATIENCE) if recurs else 1
            self.shown, self.low, self.fell_at = _in_steps(measured), None, -inf
        elif measured == 0 < self.shown or measured < self.shown - _step(self.shown) * 3 // 2:
            since, peak = self.low or (now, 0)
            self.low = since, max(peak, measured)
            if now - since >= self.patience * grace:
                self.shown, self.low, self.fell_at = _in_steps(self.low[1]), None, now
        else:
            self.low = None


class DampedExcess:
    def __init__(self, grace_seconds: float, shown: Mapping[str, Iterable[Excess]]) -> None:
        self.shown: ExcessByCard = {uuid: tuple(some) for uuid, some in shown.items()}
        self._grace = grace_seconds
        self._figures: dict[tuple[ContainerKey, str], _Figure] = {
            ((it.pod_uid, it.container), uuid): _Figure(it.excess_bytes)
            for uuid, some in self.shown.items()
            for it in some
        }

    def update(self, reading: Reading) -> None:
        """A pod that has ended is not in the reading, so its figures go at once."""
        figures, shown = {}, ExcessByCard()
        for key, container in sorted(reading.containers.items()):
            # A grant of no bytes is the whole of a card of unknown size.
            for piece in (piece for piece in container.granted if piece.memory_bytes):
                use = reading.use(container, piece.uuid)
                measured = max(0, use.memory_bytes - piece.memory_bytes) if use else 0
                figure = figures[key, piece.uuid] = self._figures.get((key, piece.uuid), _Figure(0))
                figure.update(measured, reading.at, self._grace)
                if figure.shown:
                    pod = container.pod.metadata
                    excess = Excess(
                        pod_uid=pod.uid,
                        namespace=pod.namespace,
                        pod=pod.name,
                        container=container.name,
                        granted_bytes=piece.memory_bytes,
                        excess_bytes=figure.shown,
                    )
                    shown[piece.uuid] = (*shown.get(piece.uuid, ()), excess)
        self._figures, self.shown = figures, shown


def with_excess(gpus: Iterable[Gpu], shown: ExcessByCard) -> tuple[Gpu, ...]:
    """All of it is added to the cards' unmanaged memory, and the largest parts are named."""
    every = [(uuid, it) for uuid, some in shown.items() for it in some]
    named = sorted(every, key=lambda each: -each[1].excess_bytes)[:_MOST_NAMED]
    return tuple(
        replace(
            gpu,
            unmanaged_bytes=gpu.unmanaged_bytes + sum(it.excess_bytes for it in shown[gpu.uuid]),
            over_grant=tuple(it for uuid, it in named if uuid == gpu.uuid),
        )
        if gpu.uuid in shown
        else gpu
        for gpu in gpus
    )


def _step(amount: int) -> int:
    """Eight steps to each doubling, so that steady growth is written a few dozen times in all."""
    return max(_SMALLEST_STEP, (1 << amount.bit_length()) // 16)


def _in_steps(amount: int) -> int:
    return -(-amount // _step(amount)) * _step(amount)
