"""Adds up what each slice holds and uses, reading by reading. The caller brings the time.

A tally starts at zero and never resets: a restarted agent opens new ones, under a new `run`. It
outlives its pod for a while, so that Prometheus sees its last value, and sees a pod that came and
went between two scrapes.
"""

import hashlib
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime

from gpuslice.domain.allocation import Grant, Slice
from gpuslice.domain.holding import IDLE_SECONDS, gpus_in, held_shares
from gpuslice.domain.inventory import NOTHING, Gpu, Inventory, Share
from gpuslice.kube.objects import Metadata
from gpuslice.kube.pods import containers_of, resize_on
from gpuslice_nodeagent.metering.debounce import Debouncer
from gpuslice_nodeagent.metering.reading import CardReading, MeteredContainer, Reading

LINGER_SECONDS = 600
# Nearly every kernel fills the card for an instant, so compute peaks are means over this long.
_PEAK_SECONDS = 60
# The driver frees a process's memory some time after it has stopped listing the process.
_UNTRACED_SECONDS = 10


@dataclass(slots=True)
class Tally:
    pod: Metadata
    container: str
    role: str
    piece: Slice
    card: Gpu
    gpus: float
    metered: bool
    # These two are since 1970. `opened` and `seen` are on the readings' clock.
    run: float
    start: float
    opened: float
    seen: float
    # Of its pod's last resize, each of which opens a new tally.
    revision: int = 0
    memory_bytes: int | None = None
    measured_seconds: float = 0
    idle_seconds: float = 0
    compute_gpu_seconds: float = 0
    memory_gpu_seconds: float = 0
    peak_memory_bytes: int = 0
    # The most on its card that no process accounted for, and that could have been its own.
    peak_untraced_bytes: int | None = None
    # Since it last did compute. Time that was not measured is left out.
    quiet_seconds: float = 0
    known: bool = False
    _peak_core: float = 0
    _stretch_seconds: float = 0
    _stretch_core: float = 0

    @property
    def id(self) -> str:
        name = f"{self.pod.uid}/{self.container}/{self.piece.uuid}"
        name += f"/{self.revision}" if self.revision else ""
        return hashlib.sha256(name.encode()).hexdigest()[:16]

    @property
    def held_seconds(self) -> float:
        return self.run - self.start + self.seen - self.opened

    @property
    def peak_core(self) -> float:
        return max(self._peak_core, self._stretch_core / _PEAK_SECONDS)

    def add(self, use: Share | None, core_known: bool, seconds: float) -> None:
        self.known = use is not None and core_known
        self.memory_bytes = use.memory_bytes if use else None
        if use is None:
            return
        self.peak_memory_bytes = max(self.peak_memory_bytes, use.memory_bytes)
        if self.card.memory_bytes:
            self.memory_gpu_seconds += seconds * use.memory_bytes / self.card.memory_bytes
        before = self.quiet_seconds = 0 if use.core else self.quiet_seconds
        if not core_known:
            return
        core = min(100, use.core)
        self.measured_seconds += seconds
        self.compute_gpu_seconds += seconds * core / 100
        self.quiet_seconds += 0 if core else seconds
        if self.quiet_seconds >= IDLE_SECONDS:
            # A pause counts whole, from the moment that it has lasted long enough.
            self.idle_seconds += seconds if before >= IDLE_SECONDS else self.quiet_seconds
        self._stretch_seconds += seconds
        self._stretch_core += seconds * core
        if self._stretch_seconds >= _PEAK_SECONDS:
            self._peak_core = max(self._peak_core, self._stretch_core / self._stretch_seconds)
            self._stretch_seconds = self._stretch_core = 0


@dataclass
class Tallies:
    label_keys: frozenset[str]
    by_slice: dict[tuple[str, str, str], Tally] = field(default_factory=dict)
    labels: dict[str, dict[tuple[str, str], float]] = field(default_factory=dict)
    """By pod UID, its labels of those keys, and when each was first seen."""
    at: float | None = None
    _untraced: Debouncer[str] = field(default_factory=lambda: Debouncer(_UNTRACED_SECONDS))

    def add(self, inventory: Inventory, reading: Reading, now: float, longest_step: float) -> None:
        """`now` is since 1970. A reading says nothing of a pause beyond `longest_step`."""
        step = 0 if self.at is None else reading.at - self.at
        self.at = reading.at
        cards = {gpu.uuid: gpu for gpu in inventory.gpus}
        untraced = (uuid for uuid, card in reading.cards.items() if card.untraced_bytes)
        lasting = self._untraced.settled(untraced, reading.at)
        for container in reading.containers.values():
            # What is not metered has no limits to speak of. It is tallied for the bill.
            for piece in (*container.granted, *(Slice(it, 0, 0) for it in container.unmetered)):
                key = (*container.key, piece.uuid)
                if key in self.by_slice and self.by_slice[key].piece != piece:
                    resized = self.by_slice.pop(key)
                    self.by_slice[*container.key, resized.id] = resized
                if key not in self.by_slice and piece.uuid in cards:
                    self.by_slice[key] = _open(container, piece, cards[piece.uuid], reading, now)
                if tally := self.by_slice.get(key):
                    seconds = min(step, reading.at - tally.seen) if step <= longest_step else 0
                    card = reading.cards.get(piece.uuid)
                    tally.add(*use_of(card, container), seconds)
                    if card and card.untraced_bytes is not None:
                        there = container.key in card.granted or card.unseen
                        amount = card.untraced_bytes if there and piece.uuid in lasting else 0
                        tally.peak_untraced_bytes = max(tally.peak_untraced_bytes or 0, amount)
                    tally.seen = reading.at
                    self._note_labels(container.pod.metadata, now)
        kept = reading.at - LINGER_SECONDS
        self.by_slice = {key: it for key, it in self.by_slice.items() if it.seen >= kept}
        self.labels = {uid: self.labels[uid] for uid, _, _ in self.by_slice}

    def _note_labels(self, pod: Metadata, now: float) -> None:
        since = self.labels.get(pod.uid, {})
        pairs = sorted(it for it in pod.labels.items() if it[0] in self.label_keys)
        self.labels[pod.uid] = {pair: since.get(pair, now) for pair in pairs}


def use_of(card: CardReading | None, container: MeteredContainer) -> tuple[Share | None, bool]:
    """Its use if that is known, and whether its compute is."""
    if card is None:
        return None, False
    use = card.granted.get(container.key, None if card.unseen else NOTHING)
    # Their compute could be this container's: a driver may charge MPS clients' to the server.
    untraced = any(it.core for it in (*card.unseen.values(), *card.mps_servers.values()))
    return use, card.core_known and (not untraced or bool(use and use.core))


def _open(
    container: MeteredContainer, piece: Slice, card: Gpu, reading: Reading, now: float
) -> Tally:
    pod = container.pod
    roles = {spec.name: role for spec, role in containers_of(pod)}
    members = (reading.containers[pod.metadata.uid, name] for name in roles)
    grants = tuple(Grant(it.name, roles[it.name], it.granted) for it in members)
    share = held_shares(grants).get((container.name, piece.uuid))
    start, resize = now, resize_on(pod)
    with suppress(ValueError):
        start = min(now, datetime.fromisoformat(pod.status.start_time or "").timestamp())
    return Tally(
        pod=pod.metadata,
        container=container.name,
        role=roles[container.name].value,
        piece=piece,
        card=card,
        gpus=gpus_in(share, card.memory_bytes) if share else container.unmetered[piece.uuid],
        metered=share is not None,
        run=now,
        start=now if resize else start,
        revision=resize.revision if resize else 0,
        opened=reading.at,
        seen=reading.at,
    )
