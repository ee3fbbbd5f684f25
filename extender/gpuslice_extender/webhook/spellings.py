"""vgpu-manager's and HAMi's requests, in our words.

Theirs are MiB and amounts of each card. Ours are bytes, and totals over a container's cards.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from gpuslice.domain import names
from gpuslice.domain.inventory import MAX_GPUS_PER_NODE
from gpuslice.domain.quantity import MI, Quantity, QuantityError, parse_quantity
from gpuslice.domain.request import MAX_MEMORY_BYTES, GpuRequest, RequestError


@dataclass(frozen=True)
class _Dialect:
    count: str
    cores: tuple[str, ...]
    mebibytes: str
    percent: str = ""

    @property
    def resources(self) -> set[str]:
        return {self.count, *self.cores, self.mebibytes, self.percent} - {""}


_DIALECTS = (
    # Later releases of vgpu-manager say "cores".
    _Dialect(
        "nvidia.com/vgpu-number",
        ("nvidia.com/vgpu-core", "nvidia.com/vgpu-cores"),
        "nvidia.com/vgpu-memory",
    ),
    _Dialect(
        names.NVIDIA_GPU,
        ("nvidia.com/gpucores",),
        "nvidia.com/gpumem",
        "nvidia.com/gpumem-percentage",
    ),
)
# nvidia.com/gpu alone is NVIDIA's own, which is converted only for those who opt in.
FOREIGN_RESOURCES = frozenset(n for d in _DIALECTS for n in d.resources) - {names.NVIDIA_GPU}

_ANNOTATIONS = {
    "nvidia.com/node-scheduler-policy": names.NODE_POLICY,
    "nvidia.com/device-scheduler-policy": names.CARD_POLICY,
    "nvidia.com/include-gpu-type": names.INCLUDE_MODELS,
    "nvidia.com/exclude-gpu-type": names.EXCLUDE_MODELS,
    "nvidia.com/include-gpu-uuid": names.INCLUDE_UUIDS,
    "nvidia.com/exclude-gpu-uuid": names.EXCLUDE_UUIDS,
    "hami.io/node-scheduler-policy": names.NODE_POLICY,
    "hami.io/gpu-scheduler-policy": names.CARD_POLICY,
    "nvidia.com/use-gputype": names.INCLUDE_MODELS,
    "nvidia.com/nouse-gputype": names.EXCLUDE_MODELS,
    "nvidia.com/use-gpuuuid": names.INCLUDE_UUIDS,
    "nvidia.com/nouse-gpuuuid": names.EXCLUDE_UUIDS,
}
# Values that ask for what we do anyway.
_USUAL_POLICIES = ("", "none", "topology-aware")
_UNHEEDED = {
    "nvidia.com/vgpu-compute-policy": ("fixed", "ask for tokens to borrow idle compute"),
    "nvidia.com/memory-scheduler-policy": ("physical", "overcommit is set on the node"),
    "nvidia.com/numa-bind": ("false", f"use requiredTopologyScope in {names.ALLOCATE_HINT}"),
}


def foreign_request(resources: Mapping[str, Quantity]) -> GpuRequest | None:
    """What a container asks for in another project's words. None if it asks for nothing so."""
    named = sorted(FOREIGN_RESOURCES & resources.keys())
    if not named:
        return None
    dialect = next(each for each in _DIALECTS if named[0] in each.resources)
    known = FOREIGN_RESOURCES | names.SLICE_RESOURCES | {names.NVIDIA_GPU}
    if others := sorted((known & resources.keys()) - dialect.resources):
        raise RequestError(f"{named[0]} cannot be combined with {', '.join(others)}; keep one")
    count = _amount(resources, dialect.count, MAX_GPUS_PER_NODE, "cards")
    cores = {_amount(resources, name, 100, "percent of each card") for name in dialect.cores} - {0}
    percent = _amount(resources, dialect.percent, 100, "percent of each card")
    mebibytes = _amount(resources, dialect.mebibytes, MAX_MEMORY_BYTES // MI, "MiB of each card")
    if len(cores) > 1:
        raise RequestError(f"{' and '.join(dialect.cores)} disagree; keep one")
    if percent and mebibytes:
        raise RequestError(
            f"{dialect.mebibytes} cannot be combined with {dialect.percent}; keep one"
        )
    if not count and (dialect.count in resources or not (cores or percent or mebibytes)):
        name = dialect.count if dialect.count in resources else named[0]
        raise RequestError(f"{name}: 0 asks for nothing; remove it or write more than 0")
    # With no memory named, both projects give all of it; with no compute either, the whole card.
    return GpuRequest(
        count=count or 1,
        core=max(cores, default=0 if percent or mebibytes else 100),
        memory_ratio=percent or (0 if mebibytes else 100),
        memory_bytes=mebibytes * MI,
    )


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


def translated_annotations(annotations: Mapping[str, str]) -> dict[str, str]:
    """Ours, for each of theirs that the pod does not also have in our words."""
    return {
        ours: annotations[theirs]
        for theirs, ours in _ANNOTATIONS.items()
        if annotations.get(theirs, "").strip().lower() not in _USUAL_POLICIES
        and ours not in annotations
    }


def unheeded_annotations(annotations: Mapping[str, str]) -> list[str]:
    return [
        f"annotation {key} has no effect here; {advice}"
        for key, (usual, advice) in _UNHEEDED.items()
        if annotations.get(key, usual).strip().lower() != usual
    ]
