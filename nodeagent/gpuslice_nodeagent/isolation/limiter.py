"""Keeps the limits of bursting and resized containers current, after every reading.

It also holds a container's start back until no burst is in the memory that was granted to it.
"""

import asyncio
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import NamedTuple

import structlog
from msgspec.structs import replace

from gpuslice.domain import names
from gpuslice.domain.allocation import Grant, Slice
from gpuslice.domain.demand import Role
from gpuslice.domain.inventory import Inventory, Resized, ResizeReport
from gpuslice.kube.pods import resize_on
from gpuslice.kube.resizes import record_on
from gpuslice_nodeagent.inventory.monitor import Monitor
from gpuslice_nodeagent.isolation import live
from gpuslice_nodeagent.isolation.ceilings import Round, ceilings_of, next_round
from gpuslice_nodeagent.isolation.driver import DriverLimits
from gpuslice_nodeagent.isolation.manager import IsolationManager, provider_of
from gpuslice_nodeagent.isolation.provider import IsolatedContainer
from gpuslice_nodeagent.isolation.resized import resized_in
from gpuslice_nodeagent.kubelet.checkpoint import CheckpointEntry
from gpuslice_nodeagent.kubelet.plugin import Refused
from gpuslice_nodeagent.metering.lasting import Burst
from gpuslice_nodeagent.metering.reading import ContainerKey, MeteredContainer, Reading
from gpuslice_nodeagent.node.latest import Latest
from gpuslice_nodeagent.node.state import StateFile
from gpuslice_nodeagent.pods.watch import PodRecord
from gpuslice_nodeagent.settings.agent import AgentSettings
from gpuslice_nodeagent.settings.isolation import DRIVER, NONE

# The kubelet waits 30 s for a start to be allowed, and then asks again.
START_SECONDS = 20.0

log = structlog.get_logger()


class _Verdict(NamedTuple):
    handed_out: frozenset[ContainerKey] = frozenset()
    short: frozenset[str] = frozenset()


class Limiter:
    def __init__(
        self,
        settings: AgentSettings,
        monitor: Monitor,
        isolation: IsolationManager,
        driver: DriverLimits,
    ) -> None:
        self.limits: dict[ContainerKey, tuple[Slice, ...]] = {}
        """Of every container with a slice, as last set."""
        self.bursts: dict[tuple[ContainerKey, str], Burst] = {}
        self._monitor = monitor
        self._isolation = isolation
        self._driver = driver
        self._token_resource = settings.tokens.tariff.resource
        self._ceilings: dict[tuple[ContainerKey, str], int] = {}
        # Those that nothing holds to a changed limit.
        self._watched: set[ContainerKey] = set()
        self._set_at: float | None = None
        self._verdict = Latest(_Verdict())
        self._reports: tuple[ResizeReport, ...] = ()
        self._file = StateFile(settings.state_path, "resized.json", settings.node_name, Resized)
        self._resized = self._file.load() or Resized()
        monitor.amend("resizes", self._with_resizes)

    async def admit(self, uid: str, grant: Grant, pods: Mapping[str, PodRecord]) -> None:
        """Returns once the container may start. Raises `Refused`."""
        cards = {it.uuid for it in grant.slices}
        lent = {uuid for _, uuid in self._ceilings}.union(*map(_changeable_cards, pods.values()))
        if cards.isdisjoint(lent):
            return
        with suppress(TimeoutError):
            async with asyncio.timeout(START_SECONDS):
                async for it in self._verdict.follow():
                    if (uid, grant.container) in it.handed_out and cards.isdisjoint(it.short):
                        return
        raise Refused("it waits for a pod that is over its request to give GPU memory back")

    async def follow(self, reading: Reading, checkpoint: Iterable[CheckpointEntry]) -> None:
        if not reading.at or reading.at < (self._set_at or 0):
            return  # Use may have grown between that reading and the last change.
        entries = {(it.pod_uid, it.container): it for it in checkpoint}
        entries = {key: it for key, it in entries.items() if key in reading.containers}
        gpus, containers = self._monitor.inventory.gpus, reading.containers
        self._note_ceilings([containers[key] for key in entries])
        in_force = {
            (key, uuid): self._in_force(containers[key], uuid)
            for key, uuid in self._ceilings
            if provider_of(entries[key]) != NONE and key not in self._watched
        }
        limited = {key for key, it in entries.items() if provider_of(it) != NONE}
        at_grant = {
            (key, uuid)
            for key, uuid in self._ceilings
            if key in limited and not self._is_lent(containers[key], uuid)
        }
        by_library = {key for key in limited if provider_of(entries[key]) != DRIVER}
        result = next_round(reading, gpus, self._ceilings, in_force, at_grant, by_library)
        before = self.limits
        self.limits = {key: it.slices for key, it in containers.items()} | result.limits
        self._watched = {
            key
            for key, slices in result.limits.items()
            if not await self._set(containers[key], entries[key], slices, before.get(key, ()))
        }
        for key in self._driver.changed.keys() - result.limits.keys():
            del self._driver.changed[key]
        self._set_at = time.monotonic() if before != self.limits else self._set_at or 0
        self._note_bursts(reading)
        self._publish(reading, entries, result)
        self._verdict.set(_Verdict(frozenset(entries), frozenset(result.short)))

    def _note_ceilings(self, containers: Iterable[MeteredContainer]) -> None:
        """One whose limit is taken away stays, or that would protect its burst."""
        sizes = {gpu.uuid: gpu.memory_bytes for gpu in self._monitor.inventory.gpus}
        known, self._ceilings = {key for key, _ in self._ceilings}, {}
        for it in containers:
            grants = {each.uuid: each.memory_bytes for each in it.slices if it.key in known}
            for uuid, size in (ceilings_of(it, sizes) or grants).items():
                if size:
                    self._ceilings[it.key, uuid] = size

    def _in_force(self, container: MeteredContainer, uuid: str) -> int:
        slices = self.limits.get(container.key, container.slices)
        limit = next(it.memory_bytes for it in slices if it.uuid == uuid)
        # An earlier agent may have lent it anything.
        return max(limit, self._ceilings[container.key, uuid]) if self._set_at is None else limit

    def _is_lent(self, container: MeteredContainer, uuid: str) -> bool:
        last = self.limits.get(container.key)
        if last is None:  # As an earlier agent left it.
            last = self._target(container, container.slices).directory.read_limits()
        granted = next(it.memory_bytes for it in container.slices if it.uuid == uuid)
        is_above = any(it.uuid == uuid and it.memory_bytes > granted for it in last)
        return is_above and container.key not in self._watched

    async def _set(
        self,
        container: MeteredContainer,
        entry: CheckpointEntry,
        slices: tuple[Slice, ...],
        before: tuple[Slice, ...],
    ) -> bool:
        target, started = self._target(container, slices), container.pod.container_ids
        try:
            held = await live.set_memory(
                entry, target, started.get(container.name, ""), self._driver
            )
            # A token budget writes both of these itself.
            if held and not self._has_tokens(container):
                if [it.core for it in slices] != [it.core for it in before]:
                    live.set_core(entry, target)
                target.directory.write_limits(slices)
        except OSError as error:
            if container.key not in self._watched:
                log.warning("limit not changed", container=str(container), error=str(error))
            return False
        return held

    def _note_bursts(self, reading: Reading) -> None:
        earlier, self.bursts = self.bursts, {}
        for (key, uuid), ceiling in self._ceilings.items():
            granted = next(it for it in reading.containers[key].slices if it.uuid == uuid)
            if ceiling > granted.memory_bytes or (key, uuid) in earlier:
                limit = max(ceiling, granted.memory_bytes)
                lent = self._is_lent(reading.containers[key], uuid)
                self.bursts[key, uuid] = Burst(limit, key not in self._watched, lent)

    def _publish(
        self, reading: Reading, entries: Mapping[ContainerKey, CheckpointEntry], result: Round
    ) -> None:
        reports = []
        for key, container in sorted(reading.containers.items()):
            resize, entry = resize_on(container.pod), entries.get(key)
            is_meant = resize and resize.pending and resize.pending.container == container.name
            is_asked = container.slices and names.RESIZE in container.pod.metadata.annotations
            if not (is_meant or is_asked):
                continue
            # A card of unknown size has no ceiling, and only its compute can change.
            is_set = key not in self._watched or (entry and provider_of(entry) == NONE)
            is_done = is_meant and is_set and (key in result.settled or key not in result.limits)
            applied = resize.revision if resize and entry and is_done else 0
            reports.append(ResizeReport(*key, *self._why_fixed(container, entry), applied))
        self._reports = tuple(reports)
        self._resized = resized_in(reading, self._monitor.inventory.gpus)
        if self._resized != Resized() or self._monitor.inventory.resized != Resized():
            self._file.save(self._resized)
        if self._with_resizes(self._monitor.inventory) != self._monitor.inventory:
            self._monitor.amend("resizes", self._with_resizes)

    def _why_fixed(
        self, container: MeteredContainer, entry: CheckpointEntry | None
    ) -> tuple[str, str]:
        """Of its memory, and of its compute."""
        if entry is None or container.name not in container.pod.container_ids:
            return "the container has not started", "the container has not started"
        target = self._target(container, container.slices)
        core = "its token budget sets its compute" * self._has_tokens(container)
        return live.why_memory_is_fixed(entry, target), core or live.why_core_is_fixed(
            entry, target
        )

    def _has_tokens(self, container: MeteredContainer) -> bool:
        return self._token_resource in container.pod.container(container.name).resources.limits

    def _target(self, container: MeteredContainer, slices: tuple[Slice, ...]) -> IsolatedContainer:
        grant = Grant(container.name, Role.APP, slices)
        return self._isolation.target(container.pod, grant, self._monitor.inventory.gpus)

    def _with_resizes(self, inventory: Inventory) -> Inventory:
        return replace(inventory, resizes=self._reports, resized=self._resized)


def _changeable_cards(record: PodRecord) -> set[str]:
    pod, allocation = record.stored, record.allocation
    changes = names.MEMORY_LIMIT in pod.metadata.annotations or record_on(pod)
    grants = allocation.grants if changes and not isinstance(allocation, str) else ()
    return {it.uuid for grant in grants for it in grant.slices}
