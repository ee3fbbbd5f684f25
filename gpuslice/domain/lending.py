"""The limits that are enforced on one card, as its spare memory is lent and called in.

Invariant: no limit rises into memory that is granted, in use, or under another's limit. So a limit
falls at one reading, and what that frees is lent again only at the next.
"""

from collections.abc import Sequence
from typing import NamedTuple


class Borrower(NamedTuple):
    """A container whose limit can differ from its grant. All are bytes."""

    granted: int
    # The most that it may have. It is below the grant while memory is being given back.
    ceiling: int
    # The limit under which `used` was measured.
    limit: int
    # None if it is not known.
    used: int | None

    @property
    def kept(self) -> int:
        """No limit is set below use, which frees nothing and makes CUDA's queries fail."""
        return min(self.used or 0, self.limit)

    @property
    def loan(self) -> int:
        """The most that it can have beyond its grant by now."""
        return max(max(self.limit, self.used or 0) - self.granted, 0)


def is_covered(unsold: int, borrowers: Sequence[Borrower]) -> bool:
    """Whether every grant can be used in full. `unsold` is the card's memory less its grants."""
    return sum(it.loan for it in borrowers) <= max(unsold, 0)


def next_limits(unsold: int, outsiders: int, borrowers: Sequence[Borrower]) -> list[int]:
    """`outsiders` is what all others use beyond their grants."""
    spare, covered = unsold - outsiders, is_covered(unsold, borrowers)
    taken = [max((it.used or 0) - it.granted, 0) for it in borrowers]
    wanted = [max(it.ceiling - it.granted - n, 0) for it, n in zip(borrowers, taken, strict=True)]
    parts = _shared_out(max(spare - sum(taken), 0), wanted)
    free, limits = max(spare - sum(it.loan for it in borrowers), 0), []
    for it, has, part in zip(borrowers, taken, parts, strict=True):
        due = max(min(it.granted + has + part, it.ceiling), it.kept)
        # A grant that has grown is backed only once every burst has left it.
        backed = max(it.limit, it.granted) if covered else it.limit
        rise = min(max(due - backed, 0), free) if covered and it.used is not None else 0
        limits.append(min(due, backed + rise))
        free -= rise
    return limits


def _shared_out(amount: int, wanted: Sequence[int]) -> list[int]:
    """Equally, but none gets more than it wants."""
    parts = [0] * len(wanted)
    for place, index in enumerate(sorted(range(len(wanted)), key=wanted.__getitem__)):
        parts[index] = min(wanted[index], amount // (len(wanted) - place))
        amount -= parts[index]
    return parts
