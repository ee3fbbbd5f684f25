"""What all reports share."""

import re
from collections.abc import Sequence

import msgspec


class Report(msgspec.Struct, kw_only=True, rename="camel"):
    """Base of what `-o json` prints."""


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


def naturally(name: str) -> tuple[str, str]:
    """A key by which node-2 comes before node-10."""
    return re.sub("[0-9]+", lambda digits: digits[0].zfill(24), name), name


def listed(items: Sequence[str], most: int) -> str:
    if len(items) > most:
        return f"{', '.join(items[:most])} and {len(items) - most:,} more"
    return f"{', '.join(items[:-1])} and {items[-1]}" if len(items) > 1 else "".join(items)
