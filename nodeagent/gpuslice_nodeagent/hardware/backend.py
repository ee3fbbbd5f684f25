"""What the agent needs from a source of GPUs."""

from dataclasses import dataclass
from typing import Protocol

from gpuslice.domain.errors import UserError
from gpuslice.domain.inventory import Gpu

# Some platforms, such as WSL, have no /dev/nvidia<minor>.
UNKNOWN_MINOR = -1


class BackendError(UserError):
    """No card can be read. This is never shown as a node without GPUs."""


@dataclass(frozen=True, slots=True)
class Scan:
    gpus: tuple[Gpu, ...]
    driver_version: str
    faults: tuple[str, ...] = ()
    """One line for each card that is present and could not be read."""


class GpuBackend(Protocol):
    def scan(self) -> Scan:
        """Read every card. May block, and raises `BackendError`."""

    def close(self) -> None: ...
