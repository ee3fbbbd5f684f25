"""One MPS daemon, as the agent sees it."""

import asyncio
from collections.abc import Sequence
from pathlib import Path

from gpuslice.domain.quantity import MI
from gpuslice_nodeagent.kubelet.edits import ContainerEdits, Mount
from gpuslice_nodeagent.mps import commands, shared_memory
from gpuslice_nodeagent.mps.files import (
    DaemonFiles,
    DaemonRequest,
    MpsError,
    Takeover,
    load,
    mps_root,
    store,
)

_CONTAINER_PIPE = "/var/run/nvidia-mps"


class MpsDaemon:
    """`name` is a directory's. No card may be in two daemons at once."""

    def __init__(self, state_dir: Path, name: str) -> None:
        self._root = mps_root(state_dir)
        self._files = DaemonFiles(self._root / name)

    def request(self, cards: Sequence[str]) -> None:
        """Safe to repeat. Asking for other cards restarts the daemon, which ends its clients."""
        store(self._files.request, DaemonRequest(cards=tuple(cards)))
        shared_memory.make_links(self._root)

    def release(self) -> bool:
        """Whether the daemon has stopped and its cards are as they were. Repeat until so."""
        store(self._files.request, None)
        return load(self._files.takeover, Takeover) is None

    async def objection(self) -> str | None:
        """Why a client must not start now: one that reaches no daemon runs without limits."""
        try:
            taken = load(self._files.takeover, Takeover)
        except MpsError as error:
            return str(error)
        if taken is None:
            return "no MPS daemon has started; is `gpuslice mps-daemon` running on this node?"
        silent = await asyncio.to_thread(commands.why_silent, self._files)
        return silent and f"the MPS daemon does not answer: {taken.error or silent}"

    def client_edits(self, memory_bytes: Sequence[int], percent: int) -> ContainerEdits:
        """Make the container a client. Sizes are in the order of its own cards; 0 sets no limit."""
        envs = {commands.PIPE_ENV: _CONTAINER_PIPE}
        # CUDA numbers the devices that the container sees, not the host's.
        limits = [f"{at}={max(1, size // MI)}M" for at, size in enumerate(memory_bytes) if size]
        if limits:
            envs["CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"] = ",".join(limits)
        if percent:
            envs["CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"] = str(percent)
        mounts = [Mount(self._files.pipe, _CONTAINER_PIPE), *shared_memory.mounts(self._root)]
        return ContainerEdits(envs=envs, mounts=mounts)
