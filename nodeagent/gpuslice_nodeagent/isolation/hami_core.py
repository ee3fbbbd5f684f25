"""HAMi-core's libvgpu.so, which counts a container's allocations inside its processes."""

import os
import sys
import tempfile
from pathlib import Path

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
