"""Holds containers to their memory by the driver's limit on their cgroups, whatever the image.

The toolkit's hook sets it before the program starts. A node may have no such hook and a pod can
override its variables, so the agent also sets it, and reads it back after every reading.
"""

import asyncio
import os
import time
from collections.abc import Mapping, Sequence, Set
from functools import partial
from pathlib import Path

import structlog

from gpuslice.domain.allocation import Slice
from gpuslice.domain.inventory import Mode
from gpuslice.domain.quantity import GI, MI
from gpuslice_nodeagent.hardware import memory_limits
from gpuslice_nodeagent.hardware.backend import BackendError
from gpuslice_nodeagent.inventory.monitor import Monitor
from gpuslice_nodeagent.isolation.provider import IsolatedContainer, Provider
from gpuslice_nodeagent.kubelet.edits import ContainerEdits
from gpuslice_nodeagent.metering import cgroups
from gpuslice_nodeagent.settings.isolation import DRIVER
from gpuslice_nodeagent.settings.metering import MeterSettings

# The kubelet has pulled the image by the time that it announces a start.
_START_SECONDS = 30
_POLL_SECONDS = 0.02

log = structlog.get_logger()


class DriverLimits(Provider):
    name = DRIVER
    variables = ()
    paths = ()

    def __init__(self, monitor: Monitor, settings: MeterSettings) -> None:
        self.problem = "the driver's limits have not been tried"
        """Why new containers cannot count on it."""
        self.changed: dict[tuple[str, str], Sequence[Slice]] = {}
        """By pod UID and container: its limits, where they are not as handed out."""
        self._monitor = monitor
        self._cgroup_root, self._proc_root = settings.cgroup_root, settings.proc_root
        self._groups: dict[str, Path] = {}
        self._starting = asyncio.Queue[tuple[IsolatedContainer, set[str]]]()

    async def prove(self) -> None:
        """On our own cgroup, which the runtime made as it makes others. No scan may be running."""
        inventory, answering = self._monitor.inventory, self._monitor.answering
        cards = answering.intersection(it.uuid for it in inventory.gpus if it.mode is not Mode.MIG)
        self.problem = await self._monitor.watchdog.call(partial(self._try, cards))

    def _try(self, cards: Set[str]) -> str:
        if not cgroups.is_unified(self._cgroup_root):
            return "the driver's limits need cgroup v2"
        if (own := cgroups.group_of(self._cgroup_root, os.getpid())) is None:
            return f"the agent has no cgroup of its own in {self._cgroup_root}"
        try:
            for uuid in cards:
                try:
                    memory_limits.hold(uuid, own, GI)
                finally:
                    memory_limits.hold(uuid, own, memory_limits.UNLIMITED)
        except BackendError as error:
            return str(error)
        return "" if cards else "no card could try the driver's limits"

    async def container_edits(self, target: IsolatedContainer) -> ContainerEdits:
        # The hook takes one figure for all the cards.
        largest = max(_in_mebibytes(piece.memory_bytes) for piece in target.slices)
        return ContainerEdits(
            envs={"NVIDIA_GPU_MEMORY_REQUEST": "0", "NVIDIA_GPU_MEMORY_LIMIT": str(largest)}
        )

    async def check(self, target: IsolatedContainer) -> None:
        earlier = await asyncio.to_thread(cgroups.container_groups, self._cgroup_root)
        self._starting.put_nowait((target, set(earlier)))

    async def run(self) -> None:
        """Meets each container as it starts. Its pod's status would name it seconds later."""
        async with asyncio.TaskGroup() as meetings:
            while True:
                meetings.create_task(self._meet(*await self._starting.get()))

    async def _meet(self, target: IsolatedContainer, earlier: set[str]) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while time.monotonic() < deadline:
            if group := await asyncio.to_thread(self._new_group_of, target, earlier):
                key = target.pod.uid, target.container
                await self._hold(group, self.changed.get(key, target.slices))
                return
            await asyncio.sleep(_POLL_SECONDS)

    def _new_group_of(self, target: IsolatedContainer, earlier: set[str]) -> Path | None:
        """No other container has its directory mounted."""
        own = f"/{target.directory.path.name}/"
        for container_id, group in cgroups.container_groups(self._cgroup_root).items():
            if container_id not in earlier and own in cgroups.mounts_in(group, self._proc_root):
                return group
        return None

    async def held(self, containers: Mapping[str, Sequence[Slice]]) -> dict[str, bool]:
        """For each of these container IDs that runs, whether its limits are now as granted."""
        if containers.keys() - self._groups.keys():
            self._groups = await asyncio.to_thread(cgroups.container_groups, self._cgroup_root)
        return {
            container_id: await self._hold(group, slices)
            for container_id, slices in containers.items()
            if (group := self._groups.get(container_id)) and group.exists()
        }

    async def _hold(self, group: Path, slices: Sequence[Slice]) -> bool:
        def hold() -> None:
            for leaf in cgroups.with_runtimes_leaf(group):
                # A slice of no bytes is the whole of a card of unknown size.
                for piece in (piece for piece in slices if piece.memory_bytes):
                    memory_limits.hold(piece.uuid, leaf, _in_mebibytes(piece.memory_bytes) * MI)

        try:
            await self._monitor.watchdog.call(hold)
        except BackendError as error:
            # A container that has ended, or a card that is lost, says nothing about the others.
            is_well = self._monitor.faultless.issuperset(piece.uuid for piece in slices)
            if is_well and not self.problem and await asyncio.to_thread(group.exists):
                log.warning("limit not set", cgroup=str(group), error=str(error))
                self.problem = str(error)
            return False
        return True


def _in_mebibytes(size: int) -> int:
    return max(1, size // MI)
