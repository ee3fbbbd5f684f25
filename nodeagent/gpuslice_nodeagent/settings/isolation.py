"""What holds containers to their slices, and how much of a card is sold."""

from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from gpuslice.domain.errors import UserError
from gpuslice.domain.inventory import Inventory

PROVIDERS = ("auto", "none", "mps", "hami-core", "vgpu-manager")
AUTO, NONE, MPS, HAMI_CORE, VGPU_MANAGER = PROVIDERS
# Only `auto` chooses it, as only the node can tell whether it works.
DRIVER = "driver"
_MAX_OVERCOMMIT = 10


@dataclass(frozen=True, kw_only=True)
class IsolationSettings:
    provider: str = AUTO
    library: Path | None = None
    allow_opt_out: bool = False

    def __post_init__(self) -> None:
        if self.provider not in PROVIDERS:
            raise UserError(
                f"--isolation: {self.provider[:40]!r} is not one of {', '.join(PROVIDERS)}"
            )
        if self.library and self.provider in (NONE, MPS):
            raise UserError(f"--isolation {self.provider} takes no --isolation-library")


@dataclass(frozen=True, kw_only=True)
class Overcommit:
    core: float = 1
    memory: float = 1

    def __post_init__(self) -> None:
        for name, factor in (("core", self.core), ("memory", self.memory)):
            if not 1 <= factor <= _MAX_OVERCOMMIT:
                raise UserError(
                    f"--{name}-overcommit: {factor:g} is not a factor from 1 to {_MAX_OVERCOMMIT}"
                )

    def applied_to(self, inventory: Inventory) -> Inventory:
        core, memory = round(100 * self.core), round(100 * self.memory)
        gpus = (replace(gpu, core=core, memory_percent=memory) for gpu in inventory.gpus)
        return replace(inventory, gpus=tuple(gpus))
