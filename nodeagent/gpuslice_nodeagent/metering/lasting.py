"""The evidence on which the extender evicts a pod for its excess. No I/O.

The excess that is held back errs high: it is a peak, rounded up. This errs low: it is the least use
of a whole grace period, and goes with the first reading that is within the grant.
"""

from collections import Counter, deque
from collections.abc import Container
from dataclasses import dataclass, field

from msgspec.structs import replace

from gpuslice.domain.inventory import LASTING_STEP_SECONDS, Excess, Gpu, Inventory, Lasting
from gpuslice.domain.quantity import GI
from gpuslice_nodeagent.metering.reading import ContainerKey, Reading
from gpuslice_nodeagent.settings.metering import MeterSettings

# NVML counts CUDA's contexts and modules, which a limit library sees only in part.
CONTEXT_BYTES = GI


@dataclass(slots=True)
class _Spell:
    """Of one container over its grant on one card, without a break."""

    since: float
    # The time and the pod's use at each recent reading that no later one has been below.
    lows: deque[tuple[float, int]] = field(default_factory=deque)
    shown: Lasting | None = None

    def update(self, pod_bytes: int, now: float, grace: float) -> None:
        while self.lows and self.lows[-1][1] >= pod_bytes:
            self.lows.pop()
        self.lows.append((now, pod_bytes))
        while self.lows[0][0] < now - grace:
            self.lows.popleft()
        if now - self.since < grace:
            return
        seconds = int(now - self.since) // LASTING_STEP_SECONDS * LASTING_STEP_SECONDS
        least = self.lows[0][1]
        # Growth waits for the next step, so that the Device is not rewritten at each reading.
        if self.shown is None or seconds > self.shown.seconds or least < self.shown.pod_bytes:
            self.shown = Lasting(seconds=seconds, pod_bytes=least)


class LastingExcess:
    def __init__(self, settings: MeterSettings) -> None:
        self._settings = settings
        self._spells: dict[tuple[ContainerKey, str], _Spell] = {}
        # By card: the sum of each container's grant or use, whichever is more.
        self._claimed = Counter[str]()

    @property
    def pods(self) -> set[str]:
        """The UIDs of those that have stayed over."""
        return {uid for ((uid, _), _), spell in self._spells.items() if spell.shown}

    def update(self, reading: Reading, limited: Container[ContainerKey]) -> None:
        """`limited` are the containers that an isolation provider holds to their grants."""
        over, by_pod, self._claimed = [], Counter[tuple[str, str]](), Counter()
        for key, container in reading.containers.items():
            # A grant of no bytes is the whole of a card of unknown size.
            for piece in (piece for piece in container.granted if piece.memory_bytes):
                use = reading.use(container, piece.uuid)
                used, granted = use.memory_bytes if use else 0, piece.memory_bytes
                if key in limited and used > granted:
                    used = max(used - CONTEXT_BYTES, granted)
                by_pod[key[0], piece.uuid] += used
                self._claimed[piece.uuid] += max(used, granted)
                if used > granted:
                    over.append((key, piece.uuid))
        self._spells = {it: self._spells.get(it) or _Spell(reading.at) for it in over}
        for ((uid, _), uuid), spell in self._spells.items():
            spell.update(by_pod[uid, uuid], reading.at, self._settings.grace_seconds)

    def added_to(self, inventory: Inventory) -> Inventory:
        gpus = tuple(map(self._added_to_card, inventory.gpus))
        return replace(inventory, gpus=gpus, evict_over_grant=self._settings.evict)

    def _added_to_card(self, gpu: Gpu) -> Gpu:
        """Not where nobody can be harmed, or the Device would be rewritten for ever."""

        def with_evidence(excess: Excess) -> Excess:
            spell = self._spells.get(((excess.pod_uid, excess.container), gpu.uuid))
            return replace(excess, lasting=spell.shown if spell else None)

        is_short = self._claimed[gpu.uuid] + gpu.outsiders_bytes > gpu.memory_bytes
        if not (is_short or self._settings.evict):
            return gpu
        return replace(gpu, over_grant=tuple(map(with_evidence, gpu.over_grant)))
