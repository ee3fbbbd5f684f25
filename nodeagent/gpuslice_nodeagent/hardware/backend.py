"""What the agent needs from a source of GPUs."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Protocol, TypeVar

from gpuslice.domain.errors import UserError
from gpuslice.domain.inventory import Gpu, Traits
from gpuslice_nodeagent.hardware.mig import Mig

T = TypeVar("T")

# Some platforms, such as WSL, have no /dev/nvidia<minor>.
UNKNOWN_MINOR = -1
UNKNOWN_SIZE = (
    "NVML gives no memory size, so this card is offered only whole; "
    "--unified-memory gives it a size"
)


class BackendError(UserError):
    """No card can be read. This is never shown as a node without GPUs."""


@dataclass(frozen=True, slots=True)
class Scan:
    gpus: tuple[Gpu, ...]
    driver_version: str
    faults: tuple[str, ...] = ()
    """One line for each card that is present and could not be read."""
    xids: tuple[tuple[str, int], ...] = ()
    """The UUID and number of each XID event since the last scan."""
    ecc_errors: Mapping[str, int] = field(default_factory=dict)
    """Uncorrected errors since each card's last reset, where it counts them."""
    traits: Traits = field(default_factory=Traits)


def in_common(values: Iterable[T]) -> T | None:
    distinct = set(values)
    return distinct.pop() if len(distinct) == 1 else None


class GpuBackend(Protocol):
    @property
    def mig(self) -> Mig: ...

    def open(self) -> None:
        """Before anything else. May block, raises `BackendError`, and can then be tried again."""

    def scan(self) -> Scan:
        """Read every card. May block, and raises `BackendError`."""

    def close(self) -> None: ...
