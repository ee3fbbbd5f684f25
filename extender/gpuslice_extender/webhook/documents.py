"""Other projects' objects, in which any field may be absent or of another type."""

from collections.abc import Mapping
from typing import Any

import msgspec

from gpuslice.domain.request import GpuRequest, RequestError
from gpuslice.kube.api import Json
from gpuslice.kube.objects import Resources
from gpuslice_extender.webhook.spellings import read_request


def value_at(value: Any, *path: str) -> Any:
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def mapping_at(value: Any, *path: str) -> Json:
    """Empty if there is none."""
    found = value_at(value, *path)
    return found if isinstance(found, dict) else {}


def mappings_at(value: Any, *path: str) -> list[Json]:
    """Those of a list. Any other item is an empty one, so that each keeps its index."""
    found = value_at(value, *path)
    return [*map(mapping_at, found)] if isinstance(found, list) else []


def slice_in(resources: Json, labels: Mapping[str, Any] = {}) -> GpuRequest | None:
    """Of a container's `resources`. None for plain nvidia.com/gpu, and for what is refused."""
    own = {key: str(value) for key, value in labels.items()}
    try:
        amounts = msgspec.convert(resources, Resources)
        return read_request(amounts.requests | amounts.limits, own, convert=False)
    except (msgspec.ValidationError, RequestError):
        return None
