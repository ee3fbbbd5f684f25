"""Which containers run without their node's provider. No I/O.

Each answer reads on from "the container", and is empty for one that gets the provider.
"""

from collections.abc import Iterable, Iterator
from pathlib import PurePosixPath

from gpuslice.domain.allocation import Grant
from gpuslice.domain.inventory import Gpu
from gpuslice_nodeagent.isolation.library import MAX_CARDS
from gpuslice_nodeagent.isolation.provider import Provider
from gpuslice_nodeagent.pods.node_pod import NodeContainer
from gpuslice_nodeagent.settings.isolation import DRIVER

HAS_ALL_MEMORY = "has all the memory of its cards"
# HAMi's and vgpu-manager's. Only a device plugin reads them.
_SWITCHES = ("CUDA_DISABLE_CONTROL", "DISABLE_VGPU_CONTROL")


def why_exempt(
    container: NodeContainer, grant: Grant, gpus: Iterable[Gpu], provider: Provider
) -> str:
    """Where nobody asked for the provider, it must stop no container that would have run."""
    sizes = {gpu.uuid: gpu.memory_bytes for gpu in gpus}
    if all(piece.memory_bytes >= sizes.get(piece.uuid, 0) for piece in grant.slices):
        return HAS_ALL_MEMORY
    if provider.name == DRIVER:
        return ""
    if len(grant.slices) > MAX_CARDS:
        return f"has more than {MAX_CARDS} cards"
    above = (volume_over(container, path) for path in provider.paths)
    return opts_out(container, provider) or next(filter(None, above), "")


def opts_out(container: NodeContainer, provider: Provider) -> str:
    switches = (it for it in container.env if it.name in _SWITCHES and it.value.lower() == "true")
    return next((f"sets {it.name}" for it in switches), interference(container, provider))


def interference(container: NodeContainer, provider: Provider) -> str:
    """What in the container's spec would lift the provider's limits. Its own values would win."""
    for variable in container.env:
        if variable.name.startswith(provider.variables):
            return f"sets {variable.name[:80]}"
    for path in _volumes(container):
        if any(path.is_relative_to(guarded) for guarded in provider.paths):
            return _mounts(path)
    return ""


def volume_over(container: NodeContainer, path: str) -> str:
    """The runtime would have to make that path inside the volume."""
    # In nearly every image, one of these is a link to the other.
    spellings = {PurePosixPath(path), PurePosixPath(path.replace("/var/run/", "/run/", 1))}
    over = (it for it in _volumes(container) if any(own.is_relative_to(it) for own in spellings))
    return next(map(_mounts, over), "")


def _volumes(container: NodeContainer) -> Iterator[PurePosixPath]:
    return (PurePosixPath("/", it.mount_path.lstrip("/")) for it in container.volume_mounts)


def _mounts(path: PurePosixPath) -> str:
    return f"mounts a volume at {str(path)[:80]}"
