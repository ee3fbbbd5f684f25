"""What the agent needs from a way of enforcing limits."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from gpuslice.domain.allocation import Slice
from gpuslice.kube.objects import Metadata
from gpuslice_nodeagent.isolation.directories import ContainerDirectory
from gpuslice_nodeagent.kubelet.edits import ContainerEdits


@dataclass(frozen=True, slots=True)
class IsolatedContainer:
    pod: Metadata
    container: str
    slices: Sequence[Slice]
    """In the order in which the container numbers its cards."""
    directory: ContainerDirectory


class Provider(Protocol):
    name: str
    variables: tuple[str, ...]
    """How the names begin of the variables that would lift its limits."""
    paths: tuple[str, ...]
    """Where a pod's own volume would hide its files."""

    async def container_edits(self, target: IsolatedContainer) -> ContainerEdits:
        """Write the container's files, and return its environment and mounts. Safe to repeat."""

    async def check(self, target: IsolatedContainer) -> None:
        """Raises `Refused` if the container would now start without limits."""
        return  # A preloaded library needs only its files.
