"""Lengths of time, as Prometheus writes them."""

import re

from gpuslice.domain.errors import UserError

MINUTE, HOUR, DAY = 60, 3600, 86400
_UNITS = {"w": 7 * DAY, "d": DAY, "h": HOUR, "m": MINUTE, "s": 1}
_DURATION = re.compile("".join(f"(?:([0-9]{{1,9}}){unit})?" for unit in _UNITS))


def parse_duration(text: str, flag: str) -> int:
    match = _DURATION.fullmatch(text)
    if not (text and match):
        raise UserError(f"{flag}: {text[:40]!r} is not a length of time such as 30d, 12h or 1h30m")
    return sum(
        int(it or 0) * unit for it, unit in zip(match.groups(), _UNITS.values(), strict=True)
    )


def parse_seconds(text: str, flag: str) -> int:
    """As people type it: a bare number is seconds, and there may be spaces."""
    # Spaces between two digits stay, as they could be meant in two ways.
    text = re.sub(r"\s*([a-z])\s*", r"\1", " ".join(text.split()))
    return parse_duration(f"{text}s" if text.isdecimal() else text, flag)


def readable_duration(seconds: float) -> str:
    """Its two largest units, rounded down."""
    parts, left = list[str](), int(seconds)
    for name in "dhms":
        count, left = divmod(left, _UNITS[name])
        if count or parts:
            parts.append(f"{count}{name}" if count else "")
    return "".join(parts[:2]) or "0s"
