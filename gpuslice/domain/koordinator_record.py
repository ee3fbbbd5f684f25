"""Koordinator's `device-allocated` annotation: a pod's peak on each card, without containers."""

import math
from collections.abc import Mapping

import msgspec
from msgspec import Struct

from gpuslice.domain.allocation import RecordError
from gpuslice.domain.inventory import NOTHING, Inventory, Share
from gpuslice.domain.names import GPU_CORE, GPU_MEMORY, GPU_MEMORY_RATIO, RESOURCE_ALIASES
from gpuslice.domain.quantity import Quantity, QuantityError, exact_bytes, parse_quantity


class _Entry(Struct, kw_only=True):
    minor: int
    id: str = ""
    resources: dict[str, Quantity]


class _Record(Struct):
    gpu: list[_Entry]


def minor_key(minor: int) -> str:
    """Stands in for the UUID in the records of older Koordinators, which give only a minor."""
    return f"minor:{minor}"


def encode_koordinator_record(shares: Mapping[str, Share], inventory: Inventory) -> str:
    entries = []
    for gpu in inventory.gpus:
        if (share := shares.get(gpu.uuid)) is None:
            continue
        # Rounding up gives back the ratio that was asked for, whose bytes were rounded down.
        ratio = -(-100 * share.memory_bytes // gpu.memory_bytes) if gpu.memory_bytes else 100
        resources: dict[str, Quantity] = {GPU_CORE: str(share.core)} if share.core else {}
        resources[GPU_MEMORY_RATIO] = str(ratio)
        resources[GPU_MEMORY] = exact_bytes(share.memory_bytes)
        entries.append(_Entry(minor=gpu.minor, id=gpu.uuid, resources=resources))
    return msgspec.json.encode(_Record(entries)).decode()


def decode_koordinator_record(text: str) -> dict[str, Share]:
    shares: dict[str, Share] = {}
    try:
        for entry in msgspec.json.decode(text, type=_Record).gpu:
            card = entry.id or minor_key(entry.minor)
            shares[card] = shares.get(card, NOTHING) + _share(entry)
    except (msgspec.DecodeError, QuantityError, RecursionError) as error:
        raise RecordError(f"it is malformed: {error}") from None
    if not shares:
        raise RecordError("it names no GPU")
    return shares


def _share(entry: _Entry) -> Share:
    amounts = {
        RESOURCE_ALIASES.get(name, name): math.ceil(parse_quantity(quantity))
        for name, quantity in entry.resources.items()
    }
    if GPU_MEMORY not in amounts or not all(0 <= amount < 1 << 50 for amount in amounts.values()):
        raise RecordError(f"its GPU {entry.minor} has no {GPU_MEMORY}, or an absurd amount")
    return Share(amounts.get(GPU_CORE, 0), amounts[GPU_MEMORY], 1)
