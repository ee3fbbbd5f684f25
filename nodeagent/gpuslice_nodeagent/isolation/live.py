"""Change a running container's limits, by whichever means it was started under."""

from gpuslice_nodeagent.isolation import hami_core, vgpu_config
from gpuslice_nodeagent.isolation.driver import DriverLimits
from gpuslice_nodeagent.isolation.exemptions import HAS_ALL_MEMORY
from gpuslice_nodeagent.isolation.manager import exemption_of, provider_of
from gpuslice_nodeagent.isolation.provider import IsolatedContainer
from gpuslice_nodeagent.kubelet.checkpoint import CheckpointEntry
from gpuslice_nodeagent.settings.isolation import DRIVER, HAMI_CORE, MPS, VGPU_MANAGER

_OLD_BUILD = "this build of vgpu-manager reads its limits only once"


def why_memory_is_fixed(entry: CheckpointEntry, target: IsolatedContainer) -> str:
    provider = provider_of(entry)
    if exemption_of(entry) == HAS_ALL_MEMORY:
        return "it started with whole cards, and so with no limit that could be lowered"
    if provider == MPS:
        return "MPS gives each process its limits when that starts"
    if provider == HAMI_CORE and not hami_core.can_change(target):
        return "this build of HAMi-core keeps its limits where the agent cannot find them"
    return _OLD_BUILD if provider == VGPU_MANAGER and not _has_config(target) else ""


def why_core_is_fixed(entry: CheckpointEntry, target: IsolatedContainer) -> str:
    provider = provider_of(entry)
    if provider == MPS:
        return "MPS gives each process its limits when that starts"
    if provider == HAMI_CORE and hami_core.throttles(entry.envs):
        return "HAMi-core reads its compute limit only when a process starts"
    if provider == VGPU_MANAGER and "CUDA_CORE_LIMIT_0" not in entry.envs:
        return "vgpu-manager throttles only a container that started with a compute limit"
    return _OLD_BUILD if provider == VGPU_MANAGER and not _has_config(target) else ""


async def set_memory(
    entry: CheckpointEntry, target: IsolatedContainer, container_id: str, driver: DriverLimits
) -> bool:
    """To that of the target's slices. False if nothing holds it to them. Raises OSError."""
    provider = provider_of(entry)
    if provider == DRIVER:
        driver.changed[target.pod.uid, target.container] = target.slices
        held = await driver.held({container_id: target.slices}) if container_id else {}
        return held.get(container_id, True)
    if provider == HAMI_CORE:
        return hami_core.set_memory(target)
    if changes := provider == VGPU_MANAGER and _has_config(target):
        sizes = [it.memory_bytes for it in target.slices]
        vgpu_config.set_memory(vgpu_config.config_path(target.directory.path), sizes)
    return changes


def set_core(entry: CheckpointEntry, target: IsolatedContainer) -> None:
    """Raises OSError."""
    if provider_of(entry) == VGPU_MANAGER and not why_core_is_fixed(entry, target):
        path = vgpu_config.config_path(target.directory.path)
        vgpu_config.set_compute(path, len(target.slices), target.slices[0].core)


def _has_config(target: IsolatedContainer) -> bool:
    return vgpu_config.config_path(target.directory.path).exists()
