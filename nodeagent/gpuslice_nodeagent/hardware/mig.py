"""What the agent needs from a source of GPUs to cut them into MIG instances."""

from typing import Protocol

from msgspec import Struct

from gpuslice.domain.errors import UserError
from gpuslice.domain.sharing.geometry import Piece, Profile


class MigError(UserError):
    """The driver refused."""


class InstancesHidden(MigError):
    """MIG is on, so CUDA cannot use the card as a whole, and its instances cannot be listed."""


class Instance(Struct, frozen=True, kw_only=True):
    piece: Piece
    gpu_instance: int
    # The rest describe the compute instance that spans it. Without one the UUID is empty.
    uuid: str = ""
    compute_instance: int = 0
    index: int = 0
    memory_mib: int = 0


class MigCard(Struct, frozen=True, kw_only=True):
    enabled: bool = False
    # Before Hopper a change of mode needs a reset and persists, so it is the administrator's.
    mode_is_fixed: bool = False
    # Empty on a card without MIG. Older drivers list them only while it is enabled.
    profiles: tuple[Profile, ...] = ()
    instances: tuple[Instance, ...] = ()


class Mig(Protocol):
    """Cards are named by UUID. Every call may block, and raises `MigError`."""

    def read(self, card: str) -> MigCard: ...

    def set_enabled(self, card: str, enabled: bool) -> None: ...

    def create(self, card: str, piece: Piece) -> None: ...

    def destroy(self, card: str, piece: Piece) -> None:
        """Fails while a process uses it."""
