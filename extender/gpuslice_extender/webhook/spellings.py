"""vgpu-manager's, HAMi's and Alibaba's requests, in our words.

The first two's are MiB and amounts of each card. Alibaba's are GiB, and ours are bytes. Both are
totals over a container's cards.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from gpuslice.domain import names
from gpuslice.domain.inventory import MAX_GPUS_PER_NODE
from gpuslice.domain.quantity import GI, MI, Quantity, QuantityError, parse_quantity
from gpuslice.domain.request import MAX_MEMORY_BYTES, GpuRequest, RequestError, parse_request


@dataclass(frozen=True)
class _Dialect:
    count: str
    cores: tuple[str, ...]
    mebibytes: str
    percent: str = ""

    @property
    def resources(self) -> set[str]:
        return {self.count, *self.cores, self.mebibytes, self.percent} - {""}


_HAMI = _Dialect(
    names.NVIDIA_GPU, ("nvidia.com/gpucores",), "nvidia.com/gpumem", "nvidia.com/gpumem-percentage"
)
# Later releases of vgpu-manager say "cores".
_VGPU_MANAGER = _Dialect(
    "nvidia.com/vgpu-number",
    ("nvidia.com/vgpu-core", "nvidia.com/vgpu-cores"),
    "nvidia.com/vgpu-memory",
)
HAMI_PRIORITY = "nvidia.com/priority"
ALIYUN_MEMORY, _ALIYUN_CORE = "aliyun.com/gpu-mem", "aliyun.com/gpu-core.percentage"
ALIYUN_RESOURCES = frozenset({ALIYUN_MEMORY, _ALIYUN_CORE})
# A label of the pod.
ALIYUN_COUNT = "aliyun.com/gpu-count"
# Alibaba's plugin can be set to count MiB, and no card has this many GiB.
_ALIYUN_MEBIBYTES_FROM = 512
# nvidia.com/gpu alone is NVIDIA's own, which is converted only for those who opt in.
FOREIGN_RESOURCES = (ALIYUN_RESOURCES | _HAMI.resources | _VGPU_MANAGER.resources) - {
    names.NVIDIA_GPU
}
GPU_RESOURCES = names.SLICE_RESOURCES | FOREIGN_RESOURCES | {names.NVIDIA_GPU, HAMI_PRIORITY}
# MIG instances, MPS shares and renamed replicas. Any scheduler can place those.
PARTITION_PREFIXES = ("nvidia.com/mig-", "nvidia.com/gpu-", "nvidia.com/gpu.")
# Only koord-scheduler chooses such devices.
KOORDINATOR_DEVICES = frozenset(
    f"{domain}/{device}"
    for domain in ("koordinator.sh", "kubernetes.io")
    for device in ("rdma", "fpga")
)


def read_request(
    resources: Mapping[str, Quantity], labels: Mapping[str, str] = {}, *, convert: bool
) -> GpuRequest | None:
    """What a container asks for in any spelling. `convert` is about a lone nvidia.com/gpu."""
    if not ALIYUN_RESOURCES.isdisjoint(resources):
        return _aliyun_request(resources, labels)
    return foreign_request(resources) or parse_request(
        resources, convert_nvidia_gpu=convert or HAMI_PRIORITY in resources
    )


def foreign_request(resources: Mapping[str, Quantity]) -> GpuRequest | None:
    """What a container asks for in another project's words. None if it asks for nothing so."""
    named = sorted((FOREIGN_RESOURCES - ALIYUN_RESOURCES) & resources.keys())
    if not named:
        return None
    dialect = _HAMI if named[0] in _HAMI.resources else _VGPU_MANAGER
    if others := sorted((GPU_RESOURCES & resources.keys()) - dialect.resources - {HAMI_PRIORITY}):
        raise RequestError(f"{named[0]} cannot be combined with {', '.join(others)}; keep one")
    count = _amount(resources, dialect.count, MAX_GPUS_PER_NODE, "cards")
    cores = {_amount(resources, name, 100, "percent of each card") for name in dialect.cores} - {0}
    percent = _amount(resources, dialect.percent, 100, "percent of each card")
    mebibytes = _amount(resources, dialect.mebibytes, MAX_MEMORY_BYTES // MI, "MiB of each card")
    if len(cores) > 1:
        raise RequestError(f"{' and '.join(dialect.cores)} disagree; keep one")
    if not count and (dialect.count in resources or not (cores or percent or mebibytes)):
        name = dialect.count if dialect.count in resources else named[0]
        raise RequestError(f"{name}: 0 asks for nothing; remove it or write more than 0")
    # With no memory named, both projects give all of it; with no compute either, the whole card.
    ratio = 0 if mebibytes else percent or 100
    no_compute = dialect is _HAMI and dialect.cores[0] in resources
    core = max(cores, default=100 if ratio == 100 and not no_compute else 0)
    return GpuRequest(
        count=count or 1,
        core=core,
        memory_ratio=ratio,
        memory_bytes=mebibytes * MI,
        exclusive=dialect is _HAMI and core == 100,
    )


def _aliyun_request(resources: Mapping[str, Quantity], labels: Mapping[str, str]) -> GpuRequest:
    if others := sorted((GPU_RESOURCES & resources.keys()) - ALIYUN_RESOURCES):
        raise RequestError(f"{ALIYUN_MEMORY} cannot be combined with {', '.join(others)}; keep one")
    count = whole_number(
        f"label {ALIYUN_COUNT}", labels.get(ALIYUN_COUNT, "1"), MAX_GPUS_PER_NODE, "cards"
    )
    total = _amount(resources, ALIYUN_MEMORY, MAX_MEMORY_BYTES // MI, "GiB", unit_bytes=GI)
    core = _amount(resources, _ALIYUN_CORE, 100, "percent of a card")
    if not total:
        raise RequestError(f"{ALIYUN_MEMORY} is 0 or missing; write GiB, such as 4")
    if total % count:
        raise RequestError(
            f"{ALIYUN_MEMORY}: {total} is a total and does not divide among the {count} cards of "
            f"{ALIYUN_COUNT}; did you mean {total + -total % count}?"
        )
    if core and count > 1:
        raise RequestError(
            f"{_ALIYUN_CORE} is read only for one card; ask with {names.GPU_CORE}, "
            f"{names.GPU_MEMORY} and {names.GPU_SHARED} instead"
        )
    unit = MI if total // count >= _ALIYUN_MEBIBYTES_FROM else GI
    return GpuRequest(count=count, core=core, memory_bytes=total // count * unit)


def whole_number(what: str, text: str, most: int, unit: str) -> int:
    """Of a label or an annotation."""
    if re.fullmatch(r"\+?[0-9]{1,18}", text.strip()) and 1 <= int(text.strip()) <= most:
        return int(text.strip())
    raise RequestError(f"{what}: {text[:40]!r} is not a whole number of {unit} from 1 to {most}")


def unheeded_resources(
    resources: Mapping[str, Quantity], request: GpuRequest | None
) -> Iterator[str]:
    """`request` is what `read_request` has made of them."""
    total = parse_quantity(resources.get(ALIYUN_MEMORY, 0))
    if request and total and request.memory_bytes * request.count == total * MI:
        yield f"{ALIYUN_MEMORY}: {total} is taken as MiB, since no card has so many GiB"
    if HAMI_PRIORITY in resources:
        yield f"{HAMI_PRIORITY} is dropped, as no task is paused for another; use priorityClassName"
    if all(parse_quantity(resources.get(name, 0)) for name in (_HAMI.mebibytes, _HAMI.percent)):
        yield f"{_HAMI.percent} has no effect beside {_HAMI.mebibytes}, as in HAMi; remove one"


def _amount(
    resources: Mapping[str, Quantity], name: str, most: int, unit: str, unit_bytes: int = MI
) -> int:
    quantity = resources.get(name, 0)
    try:
        amount = parse_quantity(quantity)
    except QuantityError as error:
        raise RequestError(f"{name}: {error}") from None
    if amount.denominator != 1 or not 0 <= amount <= most:
        fix = (
            f"; did you mean {max(amount // unit_bytes, 1)}?"
            if MI <= most < amount <= most * MI
            else ""
        )
        raise RequestError(f"{name}: {quantity} is not a whole number of {unit} up to {most}{fix}")
    return int(amount)
