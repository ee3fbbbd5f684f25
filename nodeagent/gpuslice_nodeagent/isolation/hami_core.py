"""HAMi-core's libvgpu.so. It reads its limits once, when a process starts."""

from pathlib import Path

from gpuslice.domain.quantity import MI
from gpuslice_nodeagent.isolation.library import PRELOAD, Library
from gpuslice_nodeagent.isolation.provider import IsolatedContainer, Provider
from gpuslice_nodeagent.kubelet.edits import ContainerEdits, Mount

_HOME = "/usr/local/vgpu"
_LIBRARY = f"{_HOME}/libvgpu.so"
_LOCKS = "/tmp/vgpulock"
# The library sets its environment from this file, over whatever the process has.
_OVERRIDES = "/overrideEnv"


class HamiCore(Provider):
    variables = (
        "CUDA_DEVICE_MEMORY_",
        "CUDA_DEVICE_SM_LIMIT",
        "CUDA_OVERSUBSCRIBE",
        "CUDA_REDIRECT",
        "GPU_CORE_UTILIZATION_POLICY",
    )
    paths = (_HOME, _OVERRIDES, PRELOAD)

    def __init__(self, library: Path | None, state: Path) -> None:
        self._library = Library(library or Path(_LIBRARY), state, _LIBRARY)

    async def container_edits(self, target: IsolatedContainer) -> ContainerEdits:
        envs = {
            "CUDA_DEVICE_MEMORY_SHARED_CACHE": f"{_HOME}/gpuslice.cache",
            "CUDA_DEVICE_SM_LIMIT": str(target.slices[0].core),
            # An image could otherwise switch throttling off.
            "GPU_CORE_UTILIZATION_POLICY": "force",
        }
        for index, piece in enumerate(target.slices):
            if piece.memory_bytes:
                envs[f"CUDA_DEVICE_MEMORY_LIMIT_{index}"] = f"{max(1, piece.memory_bytes // MI)}m"
        overrides = "".join(f"{name}={value}\n" for name, value in envs.items())
        mounts = [
            target.directory.scratch("cache", _HOME),
            *self._library.mounts(target),
            target.directory.file("overrideEnv", overrides, _OVERRIDES),
            Mount(self._library.shared_folder("locks"), _LOCKS),
        ]
        return ContainerEdits(envs=envs, mounts=mounts)
