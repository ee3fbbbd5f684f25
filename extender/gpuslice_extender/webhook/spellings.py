"""vgpu-manager's and HAMi's requests, in our words.

Theirs are MiB and amounts of each card. Ours are bytes, and totals over a container's cards.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from gpuslice.domain import names
from gpuslice.domain.inventory import MAX_GPUS_PER_NODE
from gpuslice.domain.quantity import MI, Quantity, QuantityError, parse_quantity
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
# nvidia.com/gpu alone is NVIDIA's own, which is converted only for those who opt in.
FOREIGN_RESOURCES = frozenset(_HAMI.resources | _VGPU_MANAGER.resources) - {names.NVIDIA_GPU}
GPU_RESOURCES = names.SLICE_RESOURCES | FOREIGN_RESOURCES | {names.NVIDIA_GPU, HAMI_PRIORITY}
# Only koord-scheduler chooses such devices.
KOORDINATOR_DEVICES = frozenset(
    f"{domain}/{device}"
    for domain in ("koordinator.sh", "kubernetes.io")
    for device in ("rdma", "fpga")
)


def read_request(resources: Mapping[str, Quantity], *, convert: bool) -> GpuRequest | None:
    """What a container asks for in any spelling. `convert` is about a lone nvidia.com/gpu."""
    return foreign_request(resources) or parse_request(
        resources, convert_nvidia_gpu=convert or HAMI_PRIORITY in resources
    )


def foreign_request(resources: Mapping[str, Quantity]) -> GpuRequest | None:
    """What a container asks for in another project's words. None if it asks for nothing so."""
    named = sorted(FOREIGN_RESOURCES & resources.keys())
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


def unheeded_resources(resources: Mapping[str, Quantity]) -> Iterator[str]:
    """Call it once `read_request` has accepted them."""
    if HAMI_PRIORITY in resources:
        yield f"{HAMI_PRIORITY} is dropped, as no task is paused for another; use priorityClassName"
    if all(parse_quantity(resources.get(name, 0)) for name in (_HAMI.mebibytes, _HAMI.percent)):
        yield f"{_HAMI.percent} has no effect beside {_HAMI.mebibytes}, as in HAMi; remove one"


def _amount(resources: Mapping[str, Quantity], name: str, most: int, unit: str) -> int:
    quantity = resources.get(name, 0)
    try:
        amount = parse_quantity(quantity)
    except QuantityError as error:
        raise RequestError(f"{name}: {error}") from None
    if amount.denominator != 1 or not 0 <= amount <= most:
        fix = f"; did you mean {amount // MI}?" if MI <= most < amount <= most * MI else ""
        raise RequestError(f"{name}: {quantity} is not a whole number of {unit} up to {most}{fix}")
    return int(amount)
