"""Which XIDs count as faults, and how long a card takes to recover."""

from dataclasses import dataclass

from gpuslice.domain.errors import UserError

# By NVIDIA's XID catalogue: applications' errors, and notices that ask for no action.
HARMLESS_XIDS = frozenset({13, 31, 43, 45, 63, 68, 92, 109, 121, 137})


def parse_xids(text: str) -> frozenset[int]:
    words = [word.strip() for word in text.split(",")] if text.strip() else []
    for word in words:
        if not (word.isascii() and word.isdecimal() and len(word) <= 4):
            raise UserError(f"--ignore-xids: {word[:40]!r} is not an XID number, such as 13")
    return frozenset(map(int, words))


@dataclass(frozen=True, kw_only=True)
class HealthPolicy:
    ignored_xids: frozenset[int] = HARMLESS_XIDS
    quiet_seconds: float = 300

    def __post_init__(self) -> None:
        if not 0 <= self.quiet_seconds < float("inf"):
            raise UserError(f"--recovery-seconds: {self.quiet_seconds} is not a length of time")
