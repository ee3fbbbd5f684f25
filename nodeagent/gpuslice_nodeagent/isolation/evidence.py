"""Finds out which containers their provider really holds. A flag or a mount shows nothing."""

import asyncio
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from gpuslice.domain.allocation import Slice
from gpuslice_nodeagent.isolation import hami_core, vgpu_manager
from gpuslice_nodeagent.isolation.driver import DriverLimits
from gpuslice_nodeagent.isolation.manager import provider_of
from gpuslice_nodeagent.kubelet.checkpoint import CheckpointEntry
from gpuslice_nodeagent.metering.lasting import CONTEXT_BYTES
from gpuslice_nodeagent.metering.reading import ContainerKey, MeteredContainer, Reading
from gpuslice_nodeagent.settings.isolation import DRIVER, HAMI_CORE, MPS, VGPU_MANAGER

# What a process has mapped once the library is at work in it.
_MAPPED = {HAMI_CORE: hami_core.CACHE, VGPU_MANAGER: vgpu_manager.FILE_NAME}


class Evidence:
    def __init__(self, driver: DriverLimits, proc_root: Path) -> None:
        self.held: Mapping[ContainerKey, bool] = {}
        """Leaves out the containers of which nothing is known yet."""
        self._driver = driver
        self._proc_root = proc_root
        # By container ID. They outlast the processes, so that a pod's annotation does not flap.
        self._verdicts: dict[str, bool] = {}
        self._seen: set[tuple[str, int]] = set()

    async def update(
        self,
        reading: Reading,
        checkpoint: Iterable[CheckpointEntry],
        limits: Mapping[ContainerKey, tuple[Slice, ...]] = {},
    ) -> None:
        """`limits` take the place of containers' grants."""
        started = {
            container_id: (
                replace(container, slices=limits.get(container.key, container.slices)),
                provider_of(entry),
            )
            for entry in checkpoint
            if (container := reading.containers.get((entry.pod_uid, entry.container)))
            and (container_id := container.pod.container_ids.get(container.name))
        }
        by_driver = {key: it.slices for key, (it, given) in started.items() if given == DRIVER}
        verdicts = {key: held for key, held in self._verdicts.items() if key in started}
        verdicts |= await self._driver.held(by_driver)
        seen = set()
        for container_id, (container, given) in started.items():
            if given == MPS and _has_mps_server(container, reading):
                verdicts[container_id] = True
            elif given in _MAPPED:
                for pid in reading.pids(container):
                    seen.add((container_id, pid))
                    if (container_id, pid) not in self._seen and (maps := await self._maps(pid)):
                        loaded = f"/{_MAPPED[given]}".encode() in maps
                        verdicts[container_id] = loaded and verdicts.get(container_id, True)
            if _is_past_its_limit(container, reading) and given != MPS:
                verdicts[container_id] = False
        self._verdicts, self._seen = verdicts, seen
        self.held = {started[key][0].key: held for key, held in verdicts.items()}

    async def _maps(self, pid: int) -> bytes:
        """Empty if the process is ending, or is hidden from us."""
        try:
            return await asyncio.to_thread((self._proc_root / str(pid) / "maps").read_bytes)
        except OSError:
            return b""


def _is_past_its_limit(container: MeteredContainer, reading: Reading) -> bool:
    """As when a variable from envFrom, which we cannot see, has lifted it."""
    uses = ((reading.use(container, it.uuid), it.memory_bytes) for it in container.slices)
    return any(use and size and use.memory_bytes > size + CONTEXT_BYTES for use, size in uses)


def _has_mps_server(container: MeteredContainer, reading: Reading) -> bool:
    """It has the cards to itself, so no process gets past it."""
    cards = (reading.cards.get(piece.uuid) for piece in container.slices)
    return all(card and card.mps_servers for card in cards)
