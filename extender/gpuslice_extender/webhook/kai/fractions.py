"""KAI's request for a part of a card, which is in the pod's annotations.

It is an amount of each card's memory, for one container. It reserves no compute.
"""

import math
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction

from gpuslice.domain import names
from gpuslice.domain.inventory import MAX_GPUS_PER_NODE
from gpuslice.domain.memory_limit import parse_size
from gpuslice.domain.quantity import MI, QuantityError, parse_quantity
from gpuslice.domain.request import MAX_MEMORY_BYTES, GpuRequest, RequestError
from gpuslice_extender.webhook.new_pod import NewPod
from gpuslice_extender.webhook.spellings import whole_number

FRACTION, MEMORY = AMOUNTS = "gpu-fraction", "gpu-memory"
DEVICES, CONTAINER = "gpu-fraction-num-devices", "gpu-fraction-container-name"
KEYS = (*AMOUNTS, DEVICES, CONTAINER)
_OF_A_CONTAINER = re.compile(r"nvidia\.com/container\.([^.]+)\.gpu-memory\.(request|limit)")
_DECIMAL = re.compile(r"\+?([0-9]{1,20}\.?[0-9]{0,30}|\.[0-9]{1,30})([eE][-+]?[0-9]{1,2})?")


@dataclass(frozen=True)
class Annotated:
    container: str
    request: GpuRequest
    warnings: tuple[str, ...] = ()


def amount_key(annotations: Mapping[str, str]) -> str | None:
    """A container's request comes first. A limit with no request beside it is the request too."""
    keys = _keyed(annotations, "request") or _plain(annotations) or _keyed(annotations, "limit")
    return next(iter(keys), None)


def _plain(annotations: Mapping[str, str]) -> list[str]:
    return [key for key in AMOUNTS if key in annotations]


def _keyed(annotations: Mapping[str, str], side: str) -> list[str]:
    matches = map(_OF_A_CONTAINER.fullmatch, annotations)
    return sorted(it[0] for it in matches if it and it[2] == side)


def size_in(annotations: Mapping[str, str], key: str) -> int:
    try:
        return parse_size(annotations[key])
    except RequestError as error:
        raise RequestError(f"annotation {key}: {error}") from None


def annotated_request(pod: NewPod) -> Annotated | None:
    """Raises RequestError for what KAI refuses too."""
    written = pod.metadata.annotations
    if not ((key := amount_key(written)) and pod.spec.containers):
        return None
    for keys in (_plain(written), _keyed(written, "request")):
        if len(keys) > 1:
            raise RequestError(f"annotation {keys[0]} cannot be combined with {keys[1]}; keep one")
    count = whole_number(
        f"annotation {DEVICES}", written.get(DEVICES, "1"), MAX_GPUS_PER_NODE, "cards"
    )
    keyed = _OF_A_CONTAINER.fullmatch(key)
    container = written.get(CONTAINER, keyed[1] if keyed else pod.spec.containers[0].name).strip()
    if keyed and keyed[1] != container:
        raise RequestError(f"annotation {CONTAINER} and {key} name different containers")
    if all(each.name != container for _, each in pod.containers()):
        named_by = key if keyed else CONTAINER
        raise RequestError(f"annotation {named_by}: the pod has no container {container[:63]!r}")
    if keyed:
        size = size_in(written, key)
        if MEMORY in written and _mebibytes(written[MEMORY]) * MI != size:
            raise RequestError(f"annotations {MEMORY} and {key} give different sizes; keep one")
        return Annotated(container, GpuRequest(count=count, memory_bytes=size))
    if MEMORY in written:
        request = GpuRequest(count=count, memory_bytes=_mebibytes(written[MEMORY]) * MI)
        return Annotated(container, request)
    exact = portion(FRACTION, text := written[FRACTION].strip()) * 100
    percent = math.ceil(exact)
    rounded = (
        f"annotation {FRACTION}: {text} is rounded up to {percent}% of a card; "
        f"for a finer amount, write {MEMORY} in MiB"
    )
    request = GpuRequest(count=count, memory_ratio=percent)
    return Annotated(container, request, (rounded,) * (percent != exact))


def without_an_amount(annotations: Mapping[str, str]) -> Iterator[str]:
    for key in () if amount_key(annotations) else (DEVICES, CONTAINER):
        if key in annotations:
            yield f"annotation {key} needs {FRACTION} or {MEMORY} beside it"


def portion(key: str, text: str, *, or_whole: bool = False) -> Fraction:
    value = Fraction(text) if _DECIMAL.fullmatch(text := text.strip()) else Fraction(0)
    if 0 < value < 1 or (or_whole and value == 1):
        return value
    whole = "" if or_whole else f"; for whole cards, set the limit {names.NVIDIA_GPU} instead"
    raise RequestError(
        f"annotation {key}: {text[:40]!r} is not a number between 0 and 1, such as 0.25{whole}"
    )


def _mebibytes(text: str) -> int:
    try:
        return whole_number(f"annotation {MEMORY}", text, MAX_MEMORY_BYTES // MI, "MiB")
    except RequestError as error:
        with suppress(QuantityError):
            if MI <= (amount := parse_quantity(text.strip().rstrip("Bb"))) <= MAX_MEMORY_BYTES:
                raise RequestError(f"{error}; did you mean {math.ceil(amount / MI)}?") from None
        raise
