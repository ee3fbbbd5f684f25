"""Adds the node's provider to each slice that is handed over, and checks it before each start."""

from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from gpuslice.domain.allocation import Grant
from gpuslice.domain.inventory import Gpu
from gpuslice_nodeagent.isolation.directories import ContainerDirectory
from gpuslice_nodeagent.isolation.provider import IsolatedContainer, Provider
from gpuslice_nodeagent.kubelet.checkpoint import CheckpointEntry
from gpuslice_nodeagent.kubelet.edits import ContainerEdits
from gpuslice_nodeagent.kubelet.plugin import Refused
from gpuslice_nodeagent.pods.node_pod import NodeContainer, NodePod
from gpuslice_nodeagent.settings.isolation import HAMI_CORE, NONE, VGPU_MANAGER, IsolationSettings

# In the reply, which the kubelet checkpoints: the flag may have changed since.
_PROVIDER = "gpuslice.io/isolation"
# HAMi's and vgpu-manager's. Only a device plugin reads them.
_SWITCHES = ("CUDA_DISABLE_CONTROL", "DISABLE_VGPU_CONTROL")


def provider_of(entry: CheckpointEntry) -> str:
    return entry.annotations.get(_PROVIDER, NONE)


def hides_rest_of_card(edits: ContainerEdits) -> bool:
    """The libraries make CUDA give the grant as the card's total. MPS leaves the total alone."""
    return edits.annotations.get(_PROVIDER) in (HAMI_CORE, VGPU_MANAGER)


def interference(container: NodeContainer, provider: Provider) -> str | None:
    """What in the container's spec would lift the provider's limits. Its own values would win."""
    for variable in container.env:
        if variable.name.startswith(provider.variables):
            return f"sets {variable.name[:80]}"
    for mount in container.volume_mounts:
        path = PurePosixPath("/", mount.mount_path.lstrip("/"))
        if any(path.is_relative_to(guarded) for guarded in provider.paths):
            return f"mounts a volume at {mount.mount_path[:80]}"
    return None


class IsolationManager:
    def __init__(self, settings: IsolationSettings, provider: Provider | None, root: Path) -> None:
        self._settings = settings
        self._provider = provider
        self._root = root

    async def container_edits(
        self, pod: NodePod, grant: Grant, gpus: Iterable[Gpu]
    ) -> ContainerEdits:
        if self._provider is None or self._opts_out(pod.container(grant.container), self._provider):
            return ContainerEdits()
        target = self._target(pod, grant, gpus)
        try:
            edits = await self._provider.container_edits(target)
            # A token budget may have been there first.
            if not target.directory.limits.exists():
                target.directory.write_limits(grant.slices)
        except OSError as error:
            raise Refused(f"cannot write the container's limits: {error}") from error
        edits.mounts.append(target.directory.limits_mount())
        edits.annotations[_PROVIDER] = self._settings.provider
        return edits

    async def before_start(
        self, pod: NodePod, grant: Grant, gpus: Iterable[Gpu], given: str
    ) -> None:
        """A refusal here leaves the pod waiting. In Allocate, its controller would make another."""
        if given == NONE:
            return
        target = self._target(pod, grant, gpus)
        provider = self._provider if given == self._settings.provider else None
        if provider and (reason := interference(pod.container(grant.container), provider)):
            raise Refused(
                f"container {grant.container} {reason}, which would lift its GPU limits; remove it"
            )
        if provider is None and not (target.directory.path / "files").exists():
            raise Refused(f"this node no longer runs {given}; recreate the pod")
        try:
            target.directory.empty_scratch()
        except OSError as error:
            raise Refused(f"cannot empty the container's directory: {error}") from error
        if provider:
            if not target.directory.limits.exists():
                await self.container_edits(pod, grant, gpus)
            await provider.check(target)

    def _opts_out(self, container: NodeContainer, provider: Provider) -> bool:
        switched = any(v.name in _SWITCHES and v.value.lower() == "true" for v in container.env)
        return self._settings.allow_opt_out and bool(switched or interference(container, provider))

    def _target(self, pod: NodePod, grant: Grant, gpus: Iterable[Gpu]) -> IsolatedContainer:
        # A container numbers its cards by bus address, however they were listed to it.
        buses = {gpu.uuid: gpu.bus_id for gpu in gpus}
        slices = sorted(grant.slices, key=lambda piece: buses.get(piece.uuid, ""))
        directory = ContainerDirectory(self._root, pod.metadata.uid, grant.container)
        return IsolatedContainer(pod.metadata, grant.container, slices, directory)
