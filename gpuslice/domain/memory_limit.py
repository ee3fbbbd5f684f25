"""How far beyond its request a container may go, in memory that nobody was granted."""

import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from fractions import Fraction

from msgspec import Struct

from gpuslice.domain import names
from gpuslice.domain.quantity import QuantityError, exact_bytes, parse_quantity
from gpuslice.domain.request import MAX_MEMORY_BYTES, MIN_MEMORY_BYTES, GpuRequest, RequestError

MAX_LENGTH = 8_192
_PERCENT = re.compile(r"([0-9]{1,3})\s*%")
_SIZE = re.compile(r"([0-9.]{1,20})\s*([kmgt])(i?)b?", re.IGNORECASE)


class MemoryLimit(Struct, frozen=True, gc=False):
    """Of each of a container's cards. It is bytes or percent, never both."""

    memory_bytes: int = 0
    memory_ratio: int = 0

    def on(self, card_bytes: int) -> int:
        return min(self.memory_bytes or self.memory_ratio * card_bytes // 100, card_bytes)

    def __str__(self) -> str:
        return f"{self.memory_ratio}%" if self.memory_ratio else exact_bytes(self.memory_bytes)


def parse_size(text: str) -> int:
    """Bytes of one card. Raises RequestError."""
    if match := _SIZE.fullmatch(text := text.strip()):
        number, prefix, binary = match.groups()
        # To Kubernetes, 512m is half a byte.
        if text[-1] == "m":
            raise RequestError(f"{text} means thousandths of a byte; did you mean {number}Mi?")
        text = number + prefix.upper() + binary.lower()
    size = Fraction(0)
    with suppress(QuantityError):
        size = parse_quantity(text)
    if size >= 1 and text.isdecimal() and size < MIN_MEMORY_BYTES:
        raise RequestError(f"{text} is bytes; did you mean {text}{'Gi' if size < 256 else 'Mi'}?")
    if not MIN_MEMORY_BYTES <= size <= MAX_MEMORY_BYTES:
        raise RequestError(f"{text[:40]!r} is not a size from 1Mi to 4Ti, such as 30Gi")
    return int(size)


def parse_limits(
    annotations: Mapping[str, str], containers: Collection[str]
) -> dict[str, MemoryLimit]:
    """By name, for those of `containers` that have one. Raises RequestError."""
    if not (text := annotations.get(names.MEMORY_LIMIT, "").strip()) or not containers:
        return {}
    try:
        return _limits(text, containers)
    except RequestError as error:
        raise RequestError(f"annotation {names.MEMORY_LIMIT}: {error}") from None


def check_limit(container: str, limit: MemoryLimit, request: GpuRequest) -> None:
    """Bytes and percent compare only once a card is chosen. The request then wins."""
    if (
        0 < limit.memory_bytes < request.memory_bytes
        or 0 < limit.memory_ratio < request.memory_ratio
    ):
        asked = MemoryLimit(request.memory_bytes, request.memory_ratio)
        raise RequestError(
            f"annotation {names.MEMORY_LIMIT}: {limit} is less than the {asked} that container "
            f"{container[:63]!r} asks of each card; raise it, or remove it"
        )


def _limits(text: str, containers: Collection[str]) -> dict[str, MemoryLimit]:
    if len(text) > MAX_LENGTH:
        raise RequestError(f"it is longer than {MAX_LENGTH} characters")
    if "=" not in text:
        return dict.fromkeys(containers, _limit(text))
    limits = {}
    for entry in filter(str.strip, re.split("[,\n]", text)):
        name, _, amount = map(str.strip, entry.partition("="))
        if name not in containers:
            raise RequestError(
                f"no app container or sidecar {name[:63]!r} asks for a GPU; "
                f"write 30Gi, or {min(containers)}=30Gi"
            )
        if name in limits:
            raise RequestError(f"it names container {name!r} twice")
        limits[name] = _limit(amount)
    return limits


def _limit(text: str) -> MemoryLimit:
    if not (match := _PERCENT.fullmatch(text)):
        return MemoryLimit(parse_size(text))
    if not 1 <= (percent := int(match[1])) <= 100:
        raise RequestError(f"{text} is not from 1% to 100% of a card")
    return MemoryLimit(memory_ratio=percent)
