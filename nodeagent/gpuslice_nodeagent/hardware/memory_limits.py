"""The driver's own limit on the memory that a cgroup takes of a card. It came with driver 615."""

import os
from pathlib import Path

import pynvml

from gpuslice_nodeagent.hardware.backend import BackendError

UNLIMITED: int = pynvml.NVML_DEVICE_MEMORY_LIMIT_MAX


def hold(uuid: str, cgroup: Path, limit_bytes: int) -> None:
    """Returns once the limit has been read back. May block, and raises `BackendError`."""
    try:
        handle = pynvml.nvmlDeviceGetHandleByUUID(uuid)
        if _hard_limit(handle, cgroup) == limit_bytes:
            return
        # A soft limit would stay reserved in the parents after the container has gone.
        limits = pynvml.c_nvmlSetMemoryLimits_v1_t(os.fsencode(cgroup), 0, limit_bytes)
        pynvml.nvmlDeviceSetMemoryLimits_v1(handle, limits)
    except pynvml.NVMLError as error:
        if error.value == pynvml.NVML_ERROR_FUNCTION_NOT_FOUND:
            raise BackendError("a driver before 615 has no memory limits") from None
        raise BackendError(f"the driver refuses a memory limit ({error})") from None
    if limit_bytes != UNLIMITED and _hard_limit(handle, cgroup) != limit_bytes:
        raise BackendError("the driver does not keep a memory limit that is set")


def _hard_limit(handle: object, cgroup: Path) -> int | None:
    limits = pynvml.c_nvmlGetMemoryLimits_v1_t(os.fsencode(cgroup))
    try:
        pynvml.nvmlDeviceGetMemoryLimits_v1(handle, limits)
    except pynvml.NVMLError:
        # Also its answer for a cgroup that has no limit yet.
        return None
    return int(limits.hardLimit)
