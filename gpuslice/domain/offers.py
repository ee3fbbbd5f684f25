"""How owners offer what they do not use, and how a pod asks for that."""

import re
from collections.abc import Mapping
from contextlib import suppress

from gpuslice.domain import names
from gpuslice.domain.duration import parse_seconds
from gpuslice.domain.errors import UserError
from gpuslice.domain.request import RequestError

# The percent of a card's compute that an opportunistic pod is taken to need, unless it says.
DEFAULT_SPARE_CORE = 25
# Opportunistic pods leave this much of a card free, so that its owners can speed up at once.
HEADROOM = 10


def parse_idle_timeout(text: str) -> int:
    """Raises UserError. A bare number is refused, as people mean minutes and hours by it too."""
    text, what = text.strip().lower(), f"annotation {names.IDLE_TIMEOUT}"
    if text.isdecimal():
        raise UserError(f"{what}: {text[:40]!r} has no unit; write a time such as 2h or 30m")
    if not (seconds := parse_seconds(text, what)):
        raise UserError(f"{what}: it must be more than 0; remove it to keep an idle slice")
    return seconds


def idle_timeout_in(annotations: Mapping[str, str]) -> int:
    """Zero for none. One that cannot be read offers nothing."""
    if names.IDLE_TIMEOUT in annotations:
        with suppress(UserError):
            return parse_idle_timeout(annotations[names.IDLE_TIMEOUT])
    return 0


def is_opportunistic(labels: Mapping[str, str]) -> bool:
    return labels.get(names.OPPORTUNISTIC, "").lower() == "true"


def parse_spare_core(text: str) -> int:
    match = re.fullmatch(r"([0-9]{1,3}) ?%?", text.strip())
    if not (match and 1 <= int(match[1]) <= 100):
        raise RequestError(
            f"annotation {names.OPPORTUNISTIC_CORE}: {text[:40]!r} is not a percent from 1 to 100"
        )
    return int(match[1])


def spare_core_in(labels: Mapping[str, str], annotations: Mapping[str, str]) -> int:
    """What an opportunistic pod needs of each of its cards. Zero for any other pod."""
    if not is_opportunistic(labels):
        return 0
    with suppress(RequestError):
        return parse_spare_core(annotations.get(names.OPPORTUNISTIC_CORE, ""))
    return DEFAULT_SPARE_CORE
