"""The processes on each card, from NVML or from the file of simulated conditions."""

import contextlib
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import pynvml

from gpuslice.domain.inventory import Gpu
from gpuslice.domain.quantity import GI, MI
from gpuslice_nodeagent.hardware.conditions import ConditionsFile

# The driver samples about six times a second, so a shorter window could be empty.
_LEAST_WINDOW_SECONDS = 1
# The driver keeps some memory for itself and for each context, and charges no process with it.
_CARD_OVERHEAD_BYTES = 512 * MI
_PROCESS_OVERHEAD_BYTES = 32 * MI
# For a driver that does not state its reserve.
_MOST_RESERVE_BYTES = GI


@dataclass(frozen=True, slots=True)
class Process:
    pid: int
    """In the host's PID namespace."""
    memory_bytes: int = 0
    core_percent: int = 0


@dataclass(frozen=True, slots=True)
class Activity:
    processes: tuple[Process, ...]
    core_known: bool = True
    untraced_bytes: int | None = 0
    """In use, and no process accounts for it, as with managed memory. None means unknown."""


class ProcessSource(Protocol):
    def read(self, gpus: Sequence[Gpu]) -> dict[str, Activity]:
        """By UUID, leaving out the cards that cannot tell. May block."""


class SimulatedProcesses:
    def __init__(self, conditions: ConditionsFile) -> None:
        self._conditions = conditions

    def read(self, gpus: Sequence[Gpu]) -> dict[str, Activity]:
        cards = self._conditions.read()
        found = {}
        for gpu in gpus:
            card = cards.get(gpu.minor)
            if card is None or not card.lost:
                listed = card.processes if card else ()
                processes = (Process(p.pid, p.memory_bytes, p.core_percent) for p in listed)
                untraced = card.untraced_bytes if card else 0
                found[gpu.uuid] = Activity(tuple(processes), untraced_bytes=untraced)
        return found


class NvmlProcesses:
    """For use while an `NvmlBackend` keeps the library open."""

    def __init__(self) -> None:
        self._last_read = time.time()

    def read(self, gpus: Sequence[Gpu]) -> dict[str, Activity]:
        now = time.time()
        since, self._last_read = min(self._last_read, now - _LEAST_WINDOW_SECONDS), now
        found = {}
        for gpu in gpus:
            try:
                handle = pynvml.nvmlDeviceGetHandleByUUID(gpu.uuid)
                # On both sides, or a process that starts or ends meanwhile would look untraced.
                before, memory, after = _used(handle), _memory_by_pid(handle), _used(handle)
            except pynvml.NVMLError:
                # Whether the card is unwell is for the scan to say.
                continue
            core = _core_by_pid(handle, since)
            processes = (
                Process(pid, used, (core or {}).get(pid, 0)) for pid, used in memory.items()
            )
            untraced = (
                None if before is None or after is None else _untraced(min(before, after), memory)
            )
            found[gpu.uuid] = Activity(tuple(processes), core is not None, untraced)
        return found


def _used(handle: Any) -> int | None:
    """Without the driver's reserve. None for a part that shares the node's RAM."""
    with contextlib.suppress(pynvml.NVMLError):
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle, pynvml.nvmlMemory_v2)
        # Not `used`: NVML's headers disagree on whether that includes the reserve.
        return int(memory.total - memory.reserved - memory.free) if memory.total else None
    with contextlib.suppress(pynvml.NVMLError):
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
        return int(memory.used) - _MOST_RESERVE_BYTES if memory.total else None
    return None


def _untraced(used: int, by_pid: Mapping[int, int]) -> int:
    rest = used - sum(by_pid.values())
    return rest if rest >= _CARD_OVERHEAD_BYTES + _PROCESS_OVERHEAD_BYTES * len(by_pid) else 0


def _memory_by_pid(handle: Any) -> dict[int, int]:
    listed = _running(handle, "Compute")
    for kind in ("Graphics", "MPSCompute"):
        with contextlib.suppress(pynvml.NVMLError):
            listed += _running(handle, kind)
    # A process can be on several lists, each time with all its memory.
    memory: dict[int, int] = {}
    for process in listed:
        memory[process.pid] = max(memory.get(process.pid, 0), process.usedGpuMemory or 0)
    return memory


def _running(handle: Any, kind: str) -> list[Any]:
    # The unversioned calls know only the newest drivers.
    name = f"nvmlDeviceGet{kind}RunningProcesses"
    try:
        return list(getattr(pynvml, f"{name}_v3")(handle))
    except pynvml.NVMLError as error:
        if error.value != pynvml.NVML_ERROR_FUNCTION_NOT_FOUND:
            raise
    return list(getattr(pynvml, f"{name}_v2")(handle))


def _core_by_pid(handle: Any, since: float) -> dict[int, int] | None:
    try:
        samples = pynvml.nvmlDeviceGetProcessUtilization(handle, int(since * 1e6))
    except pynvml.NVMLError as error:
        # That is how NVML says that the card was idle.
        return {} if error.value == pynvml.NVML_ERROR_NOT_FOUND else None
    by_pid: dict[int, list[int]] = {}
    for sample in samples:
        if sample.smUtil <= 100:
            by_pid.setdefault(sample.pid, []).append(sample.smUtil)
    return {pid: round(sum(values) / len(values)) for pid, values in by_pid.items()}
