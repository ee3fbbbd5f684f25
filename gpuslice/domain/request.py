"""What one container asks for, read from any of Koordinator's spellings.

Resources state totals over all the container's cards; a `GpuRequest` states one card's part.
"""

from collections.abc import Mapping
from fractions import Fraction

from msgspec import Struct

from gpuslice.domain.inventory import MAX_GPUS_PER_NODE, Gpu, Share
from gpuslice.domain.names import (
    GPU,
    GPU_CORE,
    GPU_MEMORY,
    GPU_MEMORY_RATIO,
    GPU_SHARED,
    NVIDIA_GPU,
    RESOURCE_ALIASES,
    SLICE_RESOURCES,
)
from gpuslice.domain.quantity import MI, TI, Quantity, QuantityError, exact_bytes, parse_quantity

MIN_MEMORY_BYTES = MI
MAX_MEMORY_BYTES = 4 * TI


class RequestError(ValueError):
    """A request that no cluster could meet. The message says what to write instead."""


class GpuRequest(Struct, frozen=True, kw_only=True, gc=False):
    """`count` distinct cards, and the share of each. Memory is a ratio or bytes, never both."""

    count: int = 1
    core: int = 0
    memory_ratio: int = 0
    memory_bytes: int = 0
    # Whether it takes every slot of its cards, so that no other container can use them.
    exclusive: bool = False

    def share_of(self, gpu: Gpu) -> Share | None:
        """What this takes of the card, or None if the card can only be had whole."""
        if not gpu.memory_bytes and self.memory_ratio != 100:
            return None
        memory_bytes = self.memory_bytes or self.memory_ratio * gpu.memory_bytes // 100
        return Share(self.core, memory_bytes, gpu.capacity.slots if self.exclusive else 1)


def parse_request(
    resources: Mapping[str, Quantity], *, convert_nvidia_gpu: bool = False
) -> GpuRequest | None:
    """Read a container's resources. None means that it asks for nothing of ours."""
    amounts = _amounts(resources)
    if NVIDIA_GPU in amounts:
        if len(amounts) > 1:
            raise _clash(NVIDIA_GPU, amounts.keys() - {NVIDIA_GPU})
        if not convert_nvidia_gpu:
            return None
        amounts = {GPU: 100 * amounts[NVIDIA_GPU]}
    if not amounts:
        return None

    if GPU in amounts:
        if others := amounts.keys() - {GPU, GPU_SHARED}:
            raise _clash(GPU, others)
        count = _count(amounts, GPU)
        percent = _percent_per_card(amounts, GPU, count)
        return GpuRequest(count=count, core=percent, memory_ratio=percent)

    if GPU_MEMORY in amounts and GPU_MEMORY_RATIO in amounts:
        raise _clash(GPU_MEMORY, {GPU_MEMORY_RATIO})
    if GPU_MEMORY not in amounts and GPU_MEMORY_RATIO not in amounts:
        raise RequestError(
            f"{' and '.join(sorted(amounts))} without memory is no slice; "
            f"add {GPU_MEMORY} (such as 4Gi) or {GPU_MEMORY_RATIO} (percent)"
        )
    count = _count(amounts, GPU_MEMORY_RATIO if GPU_MEMORY_RATIO in amounts else GPU_CORE)
    return GpuRequest(
        count=count,
        core=_percent_per_card(amounts, GPU_CORE, count),
        memory_ratio=_percent_per_card(amounts, GPU_MEMORY_RATIO, count),
        memory_bytes=_bytes_per_card(amounts.get(GPU_MEMORY, 0), count),
    )


def normal_form(request: GpuRequest) -> dict[str, str]:
    """The one spelling that the scheduler, quotas and the kubelet all count."""
    resources = {GPU_SHARED: str(request.count)}
    if request.core:
        resources[GPU_CORE] = str(request.core * request.count)
    if request.memory_ratio:
        resources[GPU_MEMORY_RATIO] = str(request.memory_ratio * request.count)
    else:
        resources[GPU_MEMORY] = exact_bytes(request.memory_bytes * request.count)
    return resources


def _amounts(resources: Mapping[str, Quantity]) -> dict[str, int]:
    amounts: dict[str, int] = {}
    for spelling, quantity in resources.items():
        if spelling not in SLICE_RESOURCES and spelling != NVIDIA_GPU:
            continue
        name = RESOURCE_ALIASES.get(spelling, spelling)
        amount = _whole_number(name, quantity)
        if amount and amounts.setdefault(name, amount) != amount:
            raise RequestError(f"{name} and its old kubernetes.io/ name disagree; keep one")
    return amounts


def _whole_number(name: str, quantity: Quantity) -> int:
    try:
        amount = parse_quantity(quantity)
    except QuantityError as error:
        raise RequestError(f"{name}: {error}") from None
    if amount < 0:
        raise RequestError(f"{name}: {quantity} is negative")
    if amount.denominator != 1:
        raise RequestError(f"{name}: {_fraction_advice(name, str(quantity), amount)}")
    return int(amount)


def _fraction_advice(name: str, text: str, amount: Fraction) -> str:
    if name == GPU_MEMORY:
        # The API server respells 1.2Gi as 1288490188800m, so only a small value meant mebibytes.
        mebibytes = amount * 1000 if amount < MI and text.endswith("m") else amount / MI
        return f"{text} is not a whole number of bytes; did you mean {max(1, round(mebibytes))}Mi?"
    percent = amount * 100
    if amount < 1 and percent.denominator == 1 and name != GPU_SHARED:
        fix = f"{GPU}: {percent}" if name == NVIDIA_GPU else str(percent)
        return f"{text} is not a whole number; did you mean {fix}, which is {percent}% of a card?"
    return f"{text} is not a whole number"


def _count(amounts: Mapping[str, int], implied_by: str) -> int:
    percent = amounts.get(implied_by, 0)
    count = amounts.get(GPU_SHARED) or (percent // 100 if percent % 100 == 0 else 1) or 1
    if count > MAX_GPUS_PER_NODE:
        raise RequestError(
            f"this asks for {count} GPUs, and a container gets at most {MAX_GPUS_PER_NODE}"
        )
    return count


def _percent_per_card(amounts: Mapping[str, int], name: str, count: int) -> int:
    total = amounts.get(name, 0)
    percent, remainder = divmod(total, count)
    if percent > 100 or (percent == 100 and remainder):
        cards = "one card" if count == 1 else f"each of {count} cards"
        raise RequestError(
            f"{name}: {total} is more than 100% of {cards}; write at most {100 * count}, "
            f"or set {GPU_SHARED} to the number of cards that share it"
        )
    if remainder:
        raise RequestError(
            f"{name}: {total} is a total and does not divide among {count} cards; "
            f"did you mean {(percent + 1) * count}?"
        )
    return percent


def _bytes_per_card(total: int, count: int) -> int:
    amount = total // count
    if total and amount < MIN_MEMORY_BYTES:
        if total >= MIN_MEMORY_BYTES:
            raise RequestError(f"{GPU_MEMORY}: {exact_bytes(total)} is under 1Mi for each card")
        unit = "Gi" if total < 128 else "Mi"
        raise RequestError(f"{GPU_MEMORY}: {total} is bytes; did you mean {total}{unit}?")
    if amount > MAX_MEMORY_BYTES:
        raise RequestError(
            f"{GPU_MEMORY}: {exact_bytes(total)} is more than any card has "
            f"(the limit is {exact_bytes(MAX_MEMORY_BYTES)} a card)"
        )
    return amount


def _clash(name: str, others: set[str]) -> RequestError:
    return RequestError(f"{name} cannot be combined with {', '.join(sorted(others))}; keep one")
