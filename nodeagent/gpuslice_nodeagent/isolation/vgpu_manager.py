"""vgpu-manager's libvgpu-control.so.

Recent builds take their limits from a file that we can change while they run. Earlier ones have
other layouts for that file, so they get only the environment, and write the file themselves.
"""

from collections.abc import Mapping
from pathlib import Path

from gpuslice.domain.errors import UserError
from gpuslice.domain.quantity import MI
from gpuslice_nodeagent.isolation import vgpu_config
from gpuslice_nodeagent.isolation.library import PRELOAD, Library
from gpuslice_nodeagent.isolation.provider import IsolatedContainer, Provider
from gpuslice_nodeagent.kubelet.edits import ContainerEdits, Mount
from gpuslice_nodeagent.node.state import write_atomically
from gpuslice_nodeagent.settings.isolation import VGPU_MANAGER

_HOME = "/etc/vgpu-manager"
FILE_NAME = "libvgpu-control.so"
_LIBRARY = f"{_HOME}/driver/{FILE_NAME}"
# The library has no version to ask for. Builds that check the file's layout contain this text.
_CHECKS_LAYOUT = b"config header mismatch"
# Builds with this text find a container's processes through its pod's cgroup directory.
_NEEDS_POD_CGROUP = b"host_cgroup"
_MODE_VARIABLE = "MANAGER_COMPATIBILITY_MODE"
# The open kernel modules report PIDs as the container sees them. With these bits the library
# tries that reading where the cgroups show no process of its own, so they suit either module.
_OPEN_KERNEL = 100


def counts_all_use(envs: Mapping[str, str]) -> bool:
    """Whether a container that was started with `envs` is limited on the open modules too."""
    return int(envs.get(_MODE_VARIABLE, 0)) & _OPEN_KERNEL == _OPEN_KERNEL


class VgpuManager(Provider):
    name = VGPU_MANAGER
    variables = (
        "CUDA_MEM_LIMIT",
        "CUDA_MEM_RATIO",
        "CUDA_MEM_OVERSOLD",
        "CUDA_CORE_",
        "CUDA_SM_",
        "ENV_COMPATIBILITY_MODE",
        "GPU_DEVICES_UUID",
        _MODE_VARIABLE,
        "MANAGER_VISIBLE_DEVICE",
    )
    paths = (_HOME, PRELOAD)

    def __init__(self, library: Path | None, state: Path, *, cgroup_v2: bool) -> None:
        self._library = Library(library or Path(_LIBRARY), state, _LIBRARY)
        self._mode = (2 if cgroup_v2 else 1) | _OPEN_KERNEL
        self._maps_config = _CHECKS_LAYOUT in self._library.content
        if cgroup_v2 and _NEEDS_POD_CGROUP in self._library.content:
            raise UserError(
                "this build of libvgpu-control.so can be used only with cgroup v1; "
                "install a current one"
            )

    async def container_edits(self, target: IsolatedContainer) -> ContainerEdits:
        directory = target.directory
        mounts = [
            *self._library.mounts(target),
            self._config(target),
            # The name has changed between releases.
            Mount(Path("/proc"), f"{_HOME}/host_proc", read_only=True),
            Mount(Path("/proc"), f"{_HOME}/.host_proc", read_only=True),
            directory.scratch("locks", "/tmp/.vgpu_lock"),
            directory.scratch("compute", "/tmp/.sm_node"),
        ]
        return ContainerEdits(envs=self._environment(target), mounts=mounts)

    def _config(self, target: IsolatedContainer) -> Mount:
        if not self._maps_config:
            return target.directory.scratch("config", f"{_HOME}/config")
        folder = target.directory.folder("config")
        content = vgpu_config.encode(target.pod, target.container, target.slices, self._mode)
        write_atomically(vgpu_config.config_path(target.directory.path), content)
        return Mount(folder, f"{_HOME}/config", read_only=True)

    def _environment(self, target: IsolatedContainer) -> dict[str, str]:
        uuids = ",".join(piece.uuid for piece in target.slices)
        envs = {
            "VGPU_POD_NAME": target.pod.name,
            "VGPU_POD_NAMESPACE": target.pod.namespace,
            "VGPU_POD_UID": target.pod.uid,
            "VGPU_CONTAINER_NAME": target.container,
            "GPU_DEVICES_UUID": uuids,
            "MANAGER_VISIBLE_DEVICES": uuids,
            "ENV_COMPATIBILITY_MODE": str(self._mode),
            _MODE_VARIABLE: str(self._mode),
            # One compute allowance for all the container's processes.
            "CUDA_SM_SHARED_BUCKET": "true",
        }
        for index, piece in enumerate(target.slices):
            if piece.memory_bytes:
                envs[f"CUDA_MEM_LIMIT_{index}"] = f"{max(1, piece.memory_bytes // MI)}m"
            if piece.core:
                envs[f"CUDA_CORE_LIMIT_{index}"] = str(piece.core)
        return envs
