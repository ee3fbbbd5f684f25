"""The evidence on which the extender evicts a pod for its excess. No I/O.

The excess that is held back errs high: it is a peak, rounded up. This errs low: it is the least use
of a whole grace period, and goes with the first reading that is within the grant.
"""

from collections import Counter, deque
from collections.abc import Container, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from gpuslice.domain.inventory import LASTING_STEP_SECONDS, Gpu, Inventory, Lasting
from gpuslice.domain.quantity import GI
from gpuslice_nodeagent.metering.reading import ContainerKey, Reading
from gpuslice_nodeagent.settings.metering import MeterSettings

# NVML counts CUDA's contexts and modules, which a limit library sees only in part.
CONTEXT_BYTES = GI


class Burst(NamedTuple):
    """A container's leave to use more of a card than its grant."""

    limit_bytes: int
    # Whether the agent can call the memory in as soon as it is out of use.
    enforced: bool
    # Whether its limit is above its grant. All that it uses beyond the grant is then the burst.
    lent: bool = False


Bursts = Mapping[tuple[ContainerKey, str], Burst]
NO_BURSTS: Bursts = {}


def without_context(used: int, granted: int) -> int:
    """Of a container that may burst, while its limit holds it to its grant."""
    return min(used, granted) if used <= granted + CONTEXT_BYTES else used


class _Least:
    """Of the readings of the last `seconds`."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        # The time and amount of each that no later one has been below.
        self._lows = deque[tuple[float, int]]()

    def after(self, amount: int, now: float) -> int:
        while self._lows and self._lows[-1][1] >= amount:
            self._lows.pop()
        self._lows.append((now, amount))
        while self._lows[0][0] < now - self._seconds:
            self._lows.popleft()
        return self._lows[0][1]


class _Spell:
    """Of one container over its grant on one card, without a break."""

    def __init__(self, since: float, grace: float) -> None:
        self.shown: Lasting | None = None
        self._since, self._grace = since, grace
        self._pod, self._outsiders = _Least(grace), _Least(grace)

    def update(self, pod_bytes: int, outsiders_bytes: int, now: float) -> None:
        pod, outsiders = (
            self._pod.after(pod_bytes, now),
            self._outsiders.after(outsiders_bytes, now),
        )
        if now - self._since < self._grace:
            return
        seconds = int(now - self._since) // LASTING_STEP_SECONDS * LASTING_STEP_SECONDS
        if self.shown and self.shown.seconds == seconds:
            # Growth waits for the next step, so that the Device is not rewritten at each reading.
            pod = min(pod, self.shown.pod_bytes)
            outsiders = min(outsiders, self.shown.outsiders_bytes)
        self.shown = Lasting(seconds=seconds, pod_bytes=pod, outsiders_bytes=outsiders)


class LastingExcess:
    def __init__(self, settings: MeterSettings) -> None:
        self._settings = settings
        self._spells: dict[tuple[ContainerKey, str], _Spell] = {}
        # By card: the sum of each container's grant or use, whichever is more, and outsiders' use.
        self._claimed = Counter[str]()
        self._bursts: Bursts = NO_BURSTS
        self._past_limit: set[tuple[ContainerKey, str]] = set()

    @property
    def pods(self) -> set[str]:
        """The UIDs of those that have stayed over."""
        return {uid for ((uid, _), _), spell in self._spells.items() if spell.shown}

    def update(
        self, reading: Reading, limited: Container[ContainerKey], bursts: Bursts = NO_BURSTS
    ) -> None:
        """`limited` are the containers that an isolation provider holds to their grants."""
        outsiders = {uuid: it.unmanaged.memory_bytes for uuid, it in reading.cards.items()}
        over, by_pod, self._claimed = [], Counter[tuple[str, str]](), Counter(outsiders)
        self._bursts, self._past_limit = bursts, set()
        bursting = {(uid, uuid) for (uid, _), uuid in bursts}
        for key, container in reading.containers.items():
            # A grant of no bytes is the whole of a card of unknown size.
            for piece in (piece for piece in container.granted if piece.memory_bytes):
                use = reading.use(container, piece.uuid)
                used, granted = use.memory_bytes if use else 0, piece.memory_bytes
                burst = bursts.get((key, piece.uuid))
                if not burst or used > burst.limit_bytes + CONTEXT_BYTES * (key in limited):
                    self._past_limit.add((key, piece.uuid))
                if key in limited and burst:
                    used = used if burst.lent else without_context(used, granted)
                elif key in limited and used > granted:
                    used = max(used - CONTEXT_BYTES, granted)
                # A burst may not borrow a sibling's grant, which the sibling can use at any time.
                pod = key[0], piece.uuid
                by_pod[pod] += max(used, granted) if pod in bursting else used
                self._claimed[piece.uuid] += max(used, granted)
                if used > granted:
                    over.append((key, piece.uuid))
        grace = self._settings.grace_seconds
        self._spells = {it: self._spells.get(it) or _Spell(reading.at, grace) for it in over}
        for ((uid, _), uuid), spell in self._spells.items():
            spell.update(by_pod[uid, uuid], outsiders[uuid], reading.at)

    def added_to(self, inventory: Inventory) -> Inventory:
        gpus = tuple(map(self._added_to_card, inventory.gpus))
        return replace(inventory, gpus=gpus, evict_over_grant=self._settings.evict)

    def _added_to_card(self, gpu: Gpu) -> Gpu:
        is_short, shown = self._claimed[gpu.uuid] > gpu.memory_bytes, []
        for excess in gpu.over_grant:
            place = (excess.pod_uid, excess.container), gpu.uuid
            spell, burst = self._spells.get(place), self._bursts.get(place)
            lasting = spell.shown if spell else None
            # Not where nobody can be harmed, or the Device would be rewritten for ever.
            matters = is_short or (self._settings.evict and place in self._past_limit)
            limit = burst.limit_bytes if burst and lasting else 0
            # A short burst keeps no pod away: the agent has that wait for it to end.
            if lasting or not (burst and burst.enforced) or excess.excess_bytes <= CONTEXT_BYTES:
                within = bool(burst) and not lasting and place not in self._past_limit
                lasting = lasting if matters else None
                shown.append(
                    replace(excess, lasting=lasting, limit_bytes=limit, within_limit=within)
                )
        unmanaged = gpu.outsiders_bytes + sum(it.excess_bytes for it in shown)
        return replace(gpu, unmanaged_bytes=unmanaged, over_grant=tuple(shown))
