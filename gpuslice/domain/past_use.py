"""What teams have borrowed lately. It fades, so that last week counts for less than today."""

from collections.abc import Mapping

from msgspec import Struct


class PastUse(Struct, frozen=True):
    # In seconds since 1970.
    at: float
    # By team, in percent of a card: the mean of what it has borrowed, as `faded` keeps it.
    borrowed: Mapping[str, float]


def faded(past: float, borrowing: float, seconds: float, half_life: float) -> float:
    """The mean after a team has gone on `borrowing` for so long. With no half-life it is 0."""
    if not half_life:
        return 0.0
    return borrowing + (past - borrowing) * float(0.5 ** (max(seconds, 0.0) / half_life))
