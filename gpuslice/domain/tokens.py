"""The price list for token budgets: CPU% + weight x GPU% <= tokens."""

import re
from dataclasses import dataclass

from gpuslice.domain.errors import UserError

DEFAULT_RESOURCE = "kuscale.com/token"
FLOOR_PERCENT = 10

_RESOURCE = re.compile(r"[a-z0-9]([-a-z0-9.]{0,200}[a-z0-9])?/[a-z0-9]([-a-z0-9.]{0,61}[a-z0-9])?")
_RESERVED = ("kubernetes.io/", "koordinator.sh/", "nvidia.com/")


@dataclass(frozen=True)
class Tariff:
    resource: str = DEFAULT_RESOURCE
    weight: int = 3

    def __post_init__(self) -> None:
        if not _RESOURCE.fullmatch(self.resource) or any(n in self.resource for n in _RESERVED):
            raise UserError(
                f"--token-resource: {self.resource[:80]!r} is not a resource name of its own, "
                f"such as {DEFAULT_RESOURCE}"
            )
        if not 1 <= self.weight <= 1000:
            raise UserError(f"--token-weight: {self.weight} is not from 1 to 1000")

    def shortfall(self, tokens: int, cards: int, core: int) -> str | None:
        """Why `tokens` cannot pay for `core` percent of each card, if they cannot."""
        gpu = cards * guaranteed_percent(core)
        least = FLOOR_PERCENT + self.weight * gpu
        if tokens >= least:
            return None
        return (
            f"{self.resource}: {tokens} cannot pay for {FLOOR_PERCENT}% CPU + "
            f"{self.weight} x {gpu}% GPU; write at least {least}"
        )


def guaranteed_percent(core: int) -> int:
    """A container that reserves no compute still gets the floor."""
    return core or FLOOR_PERCENT
