"""How token budgets are set up."""

from dataclasses import dataclass, field

from gpuslice.domain.errors import UserError
from gpuslice.domain.tokens import Tariff

# Each is an ID, and the kubelet takes the list in one message of at most 4 MiB.
_MAX_TOKENS = 100_000


@dataclass(frozen=True, kw_only=True)
class TokenSettings:
    # Zero serves none.
    count: int = 0
    tariff: Tariff = field(default_factory=Tariff)
    observe_only: bool = False

    def __post_init__(self) -> None:
        if not 0 <= self.count <= _MAX_TOKENS:
            raise UserError(f"--tokens: {self.count} is not from 0 to {_MAX_TOKENS}")
        if self.observe_only and not self.count:
            raise UserError("--tokens-observe-only needs --tokens")
