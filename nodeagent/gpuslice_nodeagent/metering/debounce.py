"""Keeps what comes and goes from being written to the API server. The caller brings the time."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Generic, TypeVar

from gpuslice.domain.quantity import MI

K = TypeVar("K", bound=Hashable)

# Less than this, such as a display server's few MiB, must not keep a card from being had whole.
STEP_BYTES = 256 * MI


class Debouncer(Generic[K]):
    """Passes on what has been seen without a break for `seconds`."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._since: dict[K, float] = {}

    def settled(self, seen: Iterable[K], now: float) -> set[K]:
        self._since = {key: self._since.get(key, now) for key in seen}
        return {key for key, since in self._since.items() if now - since >= self._seconds}

    def restart(self, key: K) -> None:
        del self._since[key]


class DebouncedBytes:
    """Amounts by card, in whole steps. One moves only after staying too low or too high."""

    def __init__(self, seconds: float, shown: Mapping[str, int]) -> None:
        self.shown = dict(shown)
        self._off = Debouncer[tuple[str, bool]](seconds)

    def update(self, measured: Mapping[str, int], now: float) -> None:
        wanted = {uuid: _in_steps(amount) for uuid, amount in measured.items()}
        off = [
            (uuid, amount > shown)
            for uuid, amount in wanted.items()
            # Slack on the way down, so that use near a step's edge does not swing across it.
            if amount > (shown := self.shown.get(uuid, 0))
            or measured[uuid] < shown - STEP_BYTES * 3 // 2
            or amount == 0 < shown
        ]
        shown_now = dict(self.shown)
        for uuid, rising in self._off.settled(off, now):
            shown_now[uuid] = wanted[uuid]
            self._off.restart((uuid, rising))
        self.shown = {uuid: amount for uuid, amount in shown_now.items() if amount}


def _in_steps(amount: int) -> int:
    return 0 if amount < STEP_BYTES else -(-amount // STEP_BYTES) * STEP_BYTES
