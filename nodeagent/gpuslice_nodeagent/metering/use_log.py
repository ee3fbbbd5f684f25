"""Turns readings into the record that the extender reads, and says when one is due. No I/O.

A record is written once a period. It is written sooner only to take back that a pod is quiet, or
to name a pod that must yield, and never more than 12 times a period.
"""

from collections import deque
from dataclasses import dataclass, field
from itertools import islice
from math import ceil, inf

from msgspec.structs import replace

from gpuslice.domain.inventory import NOTHING
from gpuslice.domain.measured_use import MAX_PODS, VERSION, PodUse, UseRecord
from gpuslice.domain.quantity import MI
from gpuslice_nodeagent.metering.contention import loads_of
from gpuslice_nodeagent.metering.debounce import Debouncer
from gpuslice_nodeagent.metering.reading import Reading
from gpuslice_nodeagent.metering.tally import use_of
from gpuslice_nodeagent.settings.metering import MeterSettings

WRITES_PER_PERIOD = 12


@dataclass(slots=True)
class _Pod:
    # On the readings' clock: since when it has been measured with no long gap, and when last.
    since: float
    at: float
    active_at: float
    starved: bool = False
    # The time and compute of each reading in the last period.
    cores: deque[tuple[float, int]] = field(default_factory=deque)


class UseLog:
    def __init__(self, settings: MeterSettings) -> None:
        self._period = settings.report_seconds
        self._step = self._period / WRITES_PER_PERIOD
        self._longest_gap = max(self._step, 3 * settings.interval_seconds)
        self._pods: dict[str, _Pod] = {}
        self._contended = Debouncer[str](self._step)
        self._yields: dict[str, str] = {}
        self._at = self._tried_at = self._written_at = -inf
        self._written: dict[str, PodUse] = {}
        self._reading = Reading()
        # An earlier agent's record may call a pod quiet that has worked since.
        self._must_retract = False

    def add(self, reading: Reading) -> None:
        if self._at == -inf:
            self._must_retract = any(it.slices for it in reading.containers.values())
        self._reading = reading
        self._at = now = reading.at
        for uid, core in _cores(reading).items():
            pod = self._pods.get(uid)
            # It may have worked while it was not measured.
            if pod is None or now - pod.at > self._longest_gap:
                pod = self._pods[uid] = _Pod(now, now, now, starved=bool(pod and pod.starved))
            pod.at, pod.active_at = now, now if core else pod.active_at
            pod.starved &= now - pod.active_at < self._period
            pod.cores.append((now, core))
            while pod.cores[0][0] <= now - self._period:
                pod.cores.popleft()
        pods = {uid: it.pod.metadata for (uid, _), it in reading.containers.items()}
        self._pods = {uid: it for uid, it in self._pods.items() if uid in pods}
        self._note_contention(reading, {uid for uid, it in pods.items() if it.deletion_timestamp})

    def due(self, time: float) -> UseRecord | None:
        """The record to write now, if any. `time` is the last reading's, since 1970."""
        if self._at - self._tried_at < self._step:
            return None
        known = ((uid, self._use(uid, it)) for uid, it in self._pods.items())
        pods = dict(islice(((uid, use) for uid, use in known if use), MAX_PODS))
        woken = (
            uid
            for uid, old in self._written.items()
            if uid in self._pods and old.quiet_seconds > pods.get(uid, PodUse()).quiet_seconds
        )
        is_urgent = self._yields or any(woken) or any(it.yields_to for it in self._written.values())
        is_time = self._at - self._written_at >= self._period
        if not (is_urgent or self._must_retract or (is_time and (pods or self._written))):
            return None
        self._tried_at, slices = self._at, _slices(self._reading)
        pods = {uid: replace(use, slices=slices[uid]) for uid, use in pods.items()}
        return UseRecord(
            version=VERSION, time=int(time), period_seconds=ceil(self._period), pods=pods
        )

    def written(self, record: UseRecord) -> None:
        self._written, self._must_retract = record.pods, False
        self._written_at = self._at if record.pods else -inf

    def _note_contention(self, reading: Reading, leaving: set[str]) -> None:
        """A throttle ends it within a reading or two, so one that lasts calls for an eviction."""
        loads = loads_of(reading)
        going = {uuid: it.yielders(leaving) for uuid, it in loads.items()}
        self._yields = {}
        for uuid in self._contended.settled((it for it in going if going[it]), reading.at):
            lacking = loads[uuid].lacking
            self._yields |= dict.fromkeys(going[uuid], max(lacking, key=lacking.__getitem__))
            for uid in lacking.keys() & self._pods.keys():
                self._pods[uid].starved = True

    def _use(self, uid: str, pod: _Pod) -> PodUse | None:
        """A pod that has just started says little of what it will use."""
        is_settled = pod.at - pod.since >= self._period / 2
        if pod.at != self._at or not (is_settled or pod.starved or uid in self._yields):
            return None
        quiet = pod.at - pod.active_at
        return PodUse(
            core=ceil(sum(core for _, core in pod.cores) / len(pod.cores)),
            quiet_seconds=int(quiet) if quiet >= self._period else 0,
            starved=pod.starved,
            yields_to=self._yields.get(uid, ""),
        )


def _slices(reading: Reading) -> dict[str, dict[str, tuple[tuple[int, int], ...]]]:
    found: dict[str, dict[str, tuple[tuple[int, int], ...]]] = {}
    for (uid, name), container in reading.containers.items():
        uses = [reading.use(container, piece.uuid) or NOTHING for piece in container.slices]
        if uses:
            found.setdefault(uid, {})[name] = tuple((it.core, it.memory_bytes // MI) for it in uses)
    return found


def _cores(reading: Reading) -> dict[str, int]:
    """By UID, for each running pod all of whose compute is known: that on its busiest card."""
    by_card, unknown = dict[tuple[str, str], int](), set[str]()
    for (uid, _), container in reading.containers.items():
        for piece in container.slices:
            use, is_known = use_of(reading.cards.get(piece.uuid), container)
            if use and is_known and container.pod.status.phase == "Running":
                by_card[uid, piece.uuid] = by_card.get((uid, piece.uuid), 0) + use.core
            else:
                unknown.add(uid)
    cores: dict[str, int] = {}
    for (uid, _), core in by_card.items():
        if uid not in unknown:
            cores[uid] = min(max(core, cores.get(uid, 0)), 100)
    return cores
