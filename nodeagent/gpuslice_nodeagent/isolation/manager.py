"""Adds the node's provider to each slice that is handed over, and checks it before each start."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from msgspec.structs import replace

from gpuslice.domain.allocation import Grant
from gpuslice.domain.inventory import Gpu
from gpuslice.domain.offers import spare_core_in
from gpuslice_nodeagent.isolation.directories import ContainerDirectory
from gpuslice_nodeagent.isolation.exemptions import (
    interference,
    opts_out,
    volume_over,
    why_exempt,
)
from gpuslice_nodeagent.isolation.means import Choice
from gpuslice_nodeagent.isolation.provider import IsolatedContainer, Provider
from gpuslice_nodeagent.kubelet.checkpoint import CheckpointEntry
from gpuslice_nodeagent.kubelet.edits import ContainerEdits
from gpuslice_nodeagent.kubelet.plugin import Refused
from gpuslice_nodeagent.node.latest import Latest
from gpuslice_nodeagent.pods.node_pod import NodePod
from gpuslice_nodeagent.settings.isolation import (
    AUTO,
    DRIVER,
    HAMI_CORE,
    NONE,
    VGPU_MANAGER,
    IsolationSettings,
)

# In the reply, which the kubelet checkpoints: the flag may have changed since.
_PROVIDER = "gpuslice.io/isolation"
_EXEMPTION = "gpuslice.io/isolation-exemption"


def provider_of(entry: CheckpointEntry) -> str:
    return entry.annotations.get(_PROVIDER, NONE)


def exemption_of(entry: CheckpointEntry) -> str:
    """Why the container was not given its node's provider."""
    return entry.annotations.get(_EXEMPTION, "")


def hides_rest_of_card(edits: ContainerEdits) -> bool:
    """These make CUDA give the grant as the card's total. MPS leaves the total alone."""
    return edits.annotations.get(_PROVIDER) in (DRIVER, HAMI_CORE, VGPU_MANAGER)


class IsolationManager:
    def __init__(
        self,
        settings: IsolationSettings,
        chosen: Latest[Choice],
        root: Path,
        lasting: Mapping[str, Provider],
    ) -> None:
        """`lasting` has the providers that serve their containers even when another is chosen."""
        self._settings = settings
        self._chosen = chosen
        self._root = root
        self._lasting = lasting

    async def container_edits(
        self, pod: NodePod, grant: Grant, gpus: Iterable[Gpu]
    ) -> ContainerEdits:
        provider, container = self._chosen.value.provider, pod.container(grant.container)
        if provider is None:
            return ContainerEdits()
        is_auto, gpus = self._settings.provider == AUTO, list(gpus)
        if is_auto:
            exemption = why_exempt(container, grant, gpus, provider)
        else:
            exemption = opts_out(container, provider) if self._settings.allow_opt_out else ""
        if exemption:
            return ContainerEdits(annotations={_EXEMPTION: exemption})
        edits = await self._write_files(provider, self.target(pod, grant, gpus), grant)
        if is_auto:
            # It can do without these, and in a read-only volume they would stop the container.
            edits.mounts = [m for m in edits.mounts if not volume_over(container, m.container_path)]
        return edits

    async def before_start(
        self, pod: NodePod, grant: Grant, gpus: Iterable[Gpu], given: str
    ) -> None:
        """A refusal here leaves the pod waiting. In Allocate, its controller would make another."""
        if given == NONE:
            return
        target, chosen = self.target(pod, grant, gpus), self._chosen.value
        provider = chosen.provider if given == chosen.name else self._lasting.get(given)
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
                await self._write_files(provider, target, grant)
            await provider.check(target)

    async def _write_files(
        self, provider: Provider, target: IsolatedContainer, grant: Grant
    ) -> ContainerEdits:
        try:
            edits = await provider.container_edits(target)
            # A token budget may have been there first.
            if not target.directory.limits.exists():
                target.directory.write_limits(grant.slices)
        except OSError as error:
            raise Refused(f"cannot write the container's limits: {error}") from error
        edits.mounts.append(target.directory.limits_mount())
        edits.annotations[_PROVIDER] = provider.name
        return edits

    def target(self, pod: NodePod, grant: Grant, gpus: Iterable[Gpu]) -> IsolatedContainer:
        # A container numbers its cards by bus address, however they were listed to it.
        buses = {gpu.uuid: gpu.bus_id for gpu in gpus}
        slices = sorted(grant.slices, key=lambda piece: buses.get(piece.uuid, ""))
        # A library throttles only a container that started with a limit.
        if core := spare_core_in(pod.metadata.labels, pod.metadata.annotations):
            slices = [replace(piece, core=core) for piece in slices]
        directory = ContainerDirectory(self._root, pod.metadata.uid, grant.container)
        return IsolatedContainer(pod.metadata, grant.container, slices, directory)
