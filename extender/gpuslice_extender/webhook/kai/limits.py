"""KAI's limits for a dynamic fraction. Each key names a container, and each amount is of a card."""

import math
import re
from collections.abc import Collection, Mapping

from gpuslice.domain import names
from gpuslice.domain.memory_limit import MemoryLimit
from gpuslice.domain.request import RequestError
from gpuslice_extender.webhook.kai.fractions import portion, size_in

_SIZE = re.compile(r"nvidia\.com/container\.([^.]+)\.gpu-memory\.limit")
PORTION = re.compile(r"kai\.scheduler/container\.([^.]+)\.gpu-memory\.portion\.limit")


def as_ours(annotations: Mapping[str, str], containers: Collection[str]) -> dict[str, str]:
    """The annotation to add, if any. `containers` ask for a slice. Raises RequestError."""
    limits: dict[str, MemoryLimit] = {}
    for key, text in sorted(annotations.items()):
        if not (match := _SIZE.fullmatch(key) or PORTION.fullmatch(key)):
            continue
        if (name := match[1]) not in containers:
            raise RequestError(f"annotation {key}: no container {name!r} asks for a slice")
        if name in limits:
            raise RequestError(f"annotation {key}: container {name!r} has two limits; keep one")
        limits[name] = (
            MemoryLimit(size_in(annotations, key))
            if match.re is _SIZE
            else MemoryLimit(memory_ratio=math.ceil(100 * portion(key, text, or_whole=True)))
        )
    ours = ",".join(f"{name}={limit}" for name, limit in limits.items())
    if ours and annotations.get(names.MEMORY_LIMIT, ours) != ours:
        raise RequestError(f"annotation {names.MEMORY_LIMIT} cannot be combined with KAI's limit")
    return {names.MEMORY_LIMIT: ours} if ours and names.MEMORY_LIMIT not in annotations else {}
