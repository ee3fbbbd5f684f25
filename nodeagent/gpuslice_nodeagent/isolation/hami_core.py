"""HAMi-core's libvgpu.so, which counts a container's allocations inside its processes."""

import os
import platform
import re
import struct
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO

from gpuslice.domain import names
from gpuslice.domain.quantity import MI
from gpuslice_nodeagent.host.root import HostError, Root
from gpuslice_nodeagent.isolation.elf import SharedLibrary
from gpuslice_nodeagent.isolation.library import PRELOAD, Library
from gpuslice_nodeagent.isolation.provider import IsolatedContainer, Provider
from gpuslice_nodeagent.kubelet.edits import ContainerEdits, Mount
from gpuslice_nodeagent.settings.isolation import HAMI_CORE

_HOME = "/usr/local/vgpu"
USUAL_PATH = Path(_HOME, "libvgpu.so")
# The library maps it before it passes any call on to the driver.
CACHE = "gpuslice.cache"
_LOCKS = "/tmp/vgpulock"
# The library sets its environment from this file, over whatever the process has.
_OVERRIDES = "/overrideEnv"
# That of CentOS 7, the oldest that CUDA images have had.
_OLDEST_GLIBC = (2, 17)
_IN_EVERY_IMAGE = ("libc.so.", "libpthread.so.", "ld-linux")
# The cache begins with a mark that it is ready, and its layout's version. Each allocation reads
# the cards' limits from it. Their place is known only for this layout, on x86-64.
_READY, _LAYOUT, _LIMITS_AT = struct.pack("=I", 19920718), struct.pack("=2I", 1, 2), 1600
_LIMIT_LINE = re.compile(r"^(CUDA_DEVICE_MEMORY_LIMIT_([0-9]+)=).*$", re.MULTILINE)

# It makes no CUDA context, so it takes no memory from the card's pods.
_TRIAL = f"""
import ctypes, sys
version = ctypes.byref(ctypes.c_int())
if ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(version):
    sys.exit("CUDA gave an error")
if ctypes.CDLL("libnvidia-ml.so.1").nvmlInitWithFlags(0):
    sys.exit("NVML gave an error")
if "/{CACHE}" not in open("/proc/self/maps").read():
    sys.exit("it caught no call to the driver")
"""


def without_side_effects(content: bytes) -> bytes:
    """The library as containers get it. As it is built, it would stop or change their programs."""
    library = SharedLibrary(content)
    # Where the loader cannot find the driver, not even a shell would start. The library opens the
    # driver itself, and needs these links only for what they bring along before glibc 2.34: libdl,
    # which any program that calls it has too, and libpthread. A small image may have neither.
    library.replace_needed("libcuda.so.1", "libc.so.6")
    library.replace_needed("libnvidia-ml.so.1", "libpthread.so.0", optional=True)
    library.weaken(("dlopen", "dlvsym"))
    # It would make every new file writable by all, take SIGUSR1 and SIGUSR2 from the program, and
    # crash in closing a driver that it had not found.
    library.disable(("umask", "signal", "dlclose"))
    return bytes(library)


def throttles(envs: Mapping[str, str]) -> bool:
    return envs.get("GPU_CORE_UTILIZATION_POLICY") == "force"


def can_change(target: IsolatedContainer) -> bool:
    """Whether its running processes would follow a new memory limit."""
    try:
        with _open_cache(target) as cache:
            head = cache.read(len(_READY + _LAYOUT))
    except OSError:
        return False
    is_known = head == _READY + _LAYOUT or not head.startswith(_READY)
    return is_known and platform.machine() == "x86_64"


def set_memory(target: IsolatedContainer) -> bool:
    """For its processes, and for those to come. False if it cannot be done. Raises OSError."""
    if not can_change(target):
        return False
    mebibytes = [it.memory_bytes and max(1, it.memory_bytes // MI) for it in target.slices]
    # In place and in one write, since the file itself is mounted.
    with (target.directory.path / "files" / "overrideEnv").open("r+b", buffering=0) as file:
        old = file.read().decode()
        new = _LIMIT_LINE.sub(lambda it: f"{it[1]}{mebibytes[int(it[2])]}m", old).rstrip() + "\n"
        if new.rstrip() != old.rstrip():
            os.pwrite(file.fileno(), new.ljust(len(old), "\n").encode(), 0)
    with _open_cache(target) as cache:
        if cache.read(len(_READY)) == _READY:
            limits = struct.pack(f"={len(mebibytes)}Q", *(it * MI for it in mebibytes))
            os.pwrite(cache.fileno(), limits, _LIMITS_AT)
    return True


def _open_cache(target: IsolatedContainer) -> BinaryIO:
    """The container can write it, so nothing that is read from it says where to write."""
    path = target.directory.path / "scratch" / CACHE
    return os.fdopen(os.open(path, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK), "r+b", buffering=0)


class HamiCore(Provider):
    name = HAMI_CORE
    variables = (
        "CUDA_DEVICE_MEMORY_",
        "CUDA_DEVICE_SM_LIMIT",
        "CUDA_OVERSUBSCRIBE",
        "CUDA_REDIRECT",
        "GPU_CORE_UTILIZATION_POLICY",
    )
    paths = (_HOME, _OVERRIDES, PRELOAD)

    def __init__(self, library: Path | None, state: Path, *, asked_for: bool) -> None:
        """Unless an administrator has `asked_for` it, it limits only memory."""
        self._library = Library(library or USUAL_PATH, state, str(USUAL_PATH), without_side_effects)
        self._asked_for = asked_for

    def why_unportable(self) -> str:
        """Which images it would keep from starting, whatever the node."""
        library = SharedLibrary(self._library.content)
        if library.glibc > _OLDEST_GLIBC:
            lack = f"with a glibc before {library.glibc[0]}.{library.glibc[1]}"
        elif rare := sorted(it for it in library.needed if not it.startswith(_IN_EVERY_IMAGE)):
            lack = f"that lack {rare[0][:80]}"
        else:
            return ""
        return f"this build of HAMi-core would stop images {lack}"

    async def why_unproven(self) -> str:
        """Load it as a container would, over this node's driver."""
        with tempfile.TemporaryDirectory() as folder:
            try:
                await Root(Path("/")).run(
                    Path(sys.executable),
                    *("-IS", "-c", _TRIAL),
                    LD_PRELOAD=str(self._library.copy),
                    LD_LIBRARY_PATH=os.getenv("LD_LIBRARY_PATH", ""),
                    # So that a missing symbol shows now, and not in somebody's training run.
                    LD_BIND_NOW="1",
                    CUDA_REDIRECT=str(self._library.copy),
                    CUDA_DEVICE_MEMORY_SHARED_CACHE=f"{folder}/{CACHE}",
                )
            except HostError as error:
                return f"HAMi-core does not load here ({error})"
        return ""

    async def container_edits(self, target: IsolatedContainer) -> ContainerEdits:
        throttles = self._asked_for or names.ISOLATION_PROVIDER in target.pod.labels
        envs = {
            "CUDA_DEVICE_MEMORY_SHARED_CACHE": f"{_HOME}/{CACHE}",
            "CUDA_DEVICE_SM_LIMIT": str(target.slices[0].core if throttles else 0),
            # An image could otherwise decide this.
            "GPU_CORE_UTILIZATION_POLICY": "force" if throttles else "disable",
        }
        for index, piece in enumerate(target.slices):
            if piece.memory_bytes:
                envs[f"CUDA_DEVICE_MEMORY_LIMIT_{index}"] = f"{max(1, piece.memory_bytes // MI)}m"
        overrides = "".join(f"{name}={value}\n" for name, value in envs.items())
        mounts = [
            *self._library.mounts(target),
            target.directory.scratch_file(CACHE, f"{_HOME}/{CACHE}"),
            target.directory.file("overrideEnv", overrides, _OVERRIDES),
            # To throttle, some builds find their host PID while they hold a lock of the whole node.
            Mount(self._library.shared_folder("locks", "lock"), _LOCKS)
            if throttles
            else target.directory.scratch("locks", _LOCKS),
        ]
        # Errors only. It would otherwise greet on every program's standard error.
        return ContainerEdits(envs=envs | {"LIBCUDA_LOG_LEVEL": "0"}, mounts=mounts)
