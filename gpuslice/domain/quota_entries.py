"""Read the entries of a quota's min and max, however they are spelt."""

import re
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from fractions import Fraction

from msgspec import Struct

from gpuslice.domain import names
from gpuslice.domain.duration import parse_seconds
from gpuslice.domain.errors import UserError
from gpuslice.domain.quantity import (
    GI,
    MI,
    Quantity,
    QuantityError,
    exact_bytes,
    parse_quantity,
)
from gpuslice.domain.sharing.profiles import profile_of
from gpuslice.domain.team_quota import (
    Amounts,
    Measure,
    TeamQuota,
    Unit,
)

MAX_RESOURCES = 64


class QuotaError(ValueError):
    """The message says what to write instead."""


# Each resource's measure, and how much of that one of it is.
_RESOURCES = {
    names.GPU: (Measure.CARDS, 1),
    names.GPU_MEMORY_RATIO: (Measure.MEMORY_PERCENT, 1),
    names.GPU_CORE: (Measure.CORE_PERCENT, 1),
    names.GPU_MEMORY: (Measure.BYTES, 1),
    names.GPU_SHARED: (Measure.SLICES, 1),
    names.NVIDIA_GPU: (Measure.CARDS, 100),
    "nos.nebuly.com/gpu-memory": (Measure.BYTES, GI),
    "nvidia.com/gpumem": (Measure.BYTES, MI),
    "nvidia.com/gpumem-percentage": (Measure.MEMORY_PERCENT, 1),
    "nvidia.com/gpucores": (Measure.CORE_PERCENT, 1),
    "nvidia.com/vgpu-memory": (Measure.BYTES, MI),
    "nvidia.com/vgpu-core": (Measure.CORE_PERCENT, 1),
    "nvidia.com/vgpu-cores": (Measure.CORE_PERCENT, 1),
    "nvidia.com/vgpu-number": (Measure.SLICES, 1),
}
_OF_A_MODEL = re.compile(r"([a-z0-9][a-z0-9-]{0,62})\.model\.gpuslice\.io/(.*)")
_MEANT_FOR_US = re.compile(r"^gpu[^/]*$|gpuslice|(koordinator\.sh|kubernetes\.io|nebuly\.com)/gpu")
# As alike as names that differ in a letter or two, and the real resources that are so alike.
_NEAR = 0.9
_NEAR_OURS = ("nvidia.com/pgpu", "nvidia.com/vgpu")
# More than any cluster has.
_MAX_AMOUNT = 1 << 62


class Reading(Struct, frozen=True):
    """What stands of a quota's entries, and what is wrong with the others."""

    quota: TeamQuota
    faults: list[str]
    # The units whose max is 0 only because the one that was written cannot be read.
    held: list[Unit]


def parse_quota(
    name: str,
    namespaces: Iterable[str],
    least: Mapping[str, Quantity],
    most: Mapping[str, Quantity],
) -> TeamQuota:
    reading = read_entries(name, namespaces, least, most)
    if reading.faults:
        raise QuotaError(reading.faults[0])
    return reading.quota


def read_entries(
    name: str,
    namespaces: Iterable[str],
    least: Mapping[str, object],
    most: Mapping[str, object] | None,
) -> Reading:
    """Never fails open: a max that cannot be read becomes 0, unless another bounds its cards.

    `most` is None if there may be a max, and none of it can be read.
    """
    faults: list[str] = []
    written = sorted({*least, *(most or ())})
    if len(written) > MAX_RESOURCES:
        faults.append(f"it names {len(written)} resources, and the limit is {MAX_RESOURCES}")
        written, least, most = [], {}, {} if most == {} else None
    # Only cards can be guaranteed, as a profile may not exist tomorrow.
    unpromised = [it for it in least if profile_of(_name_and_model(it)[0])]
    minimum, _ = _amounts("min", {it: least[it] for it in least if it not in unpromised}, faults)
    maximum, lost = _amounts("max", most or {}, faults)
    for unit in [unit for unit in minimum if minimum[unit] > maximum.get(unit, _MAX_AMOUNT)]:
        faults.append(
            f"its min of {unit} ({unit.describe(minimum[unit])}) is above "
            f"its max ({unit.describe(maximum[unit])})"
        )
        minimum[unit] = maximum[unit]
    # A slice need ask for no compute, so a max of that bounds nobody.
    bounded = {unit.model for unit in maximum if unit.measure is not Measure.CORE_PERCENT}
    unbounded = ({""} if most is None else lost) - bounded
    held = [
        Unit(Measure.PARTITIONS if profile_of(it) else Measure.CARDS, it)
        for it in sorted(unbounded)
    ]
    resources = {resource: known for resource in written if (known := _unit_of(resource))}
    ignored = tuple(it for it in written if not (it in resources or _is_misspelt(it)))
    ignored += tuple(f"a min of {it}" for it in sorted(unpromised))
    for unit in held:
        if all(unit != named for named, _ in resources.values()):
            resources[f"{unit.model}.model.gpuslice.io/gpu" if unit.model else names.GPU] = unit, 1
    quota = TeamQuota(
        name=name,
        namespaces=tuple(sorted(set(namespaces))),
        min=minimum,
        max=maximum | dict.fromkeys(held, Fraction()),
        resources=resources,
        ignored=ignored,
    )
    return Reading(quota, faults, held)


def parse_min_runtime(text: str) -> int:
    try:
        return parse_seconds(text, names.MIN_RUNTIME)
    except UserError as error:
        raise QuotaError(f"annotation {error}") from None


def _unit_of(resource: str) -> tuple[Unit, int] | None:
    name, model = _name_and_model(resource)
    if not model and profile_of(name):
        return Unit(Measure.PARTITIONS, name), 1
    known = _RESOURCES.get(names.RESOURCE_ALIASES.get(name, name))
    return (Unit(known[0], model), known[1]) if known else None


def _name_and_model(resource: str) -> tuple[str, str]:
    name = resource.removeprefix("requests.").removeprefix("limits.")
    match = _OF_A_MODEL.fullmatch(name.lower())
    return (f"koordinator.sh/{match[2]}", match[1]) if match else (name, "")


def _is_misspelt(resource: str) -> bool:
    """Of a resource that we do not know: whether it was meant as one that we do."""
    name = _name_and_model(resource.strip().lower())[0][:80]
    is_near = name not in _NEAR_OURS and get_close_matches(name, _RESOURCES, 1, _NEAR)
    return bool(is_near or _MEANT_FOR_US.search(resource.lower()))


def _amounts(
    field: str, written: Mapping[str, object], faults: list[str]
) -> tuple[Amounts, set[str]]:
    """Also the models of the entries that cannot be read, where "" is every model."""
    amounts: Amounts = {}
    lost = set[str]()
    for resource in sorted(written):
        where = f"{field} of {resource}"
        if known := _unit_of(resource):
            unit, scale = known
            try:
                amount = _amount(written[resource], unit, scale)
            except (QuotaError, QuantityError) as error:
                faults.append(f"{where}: {error}")
                lost.add(unit.model)
                continue
            if amounts.setdefault(unit, amount) != amount:
                faults.append(f"{where} disagrees with another name for {unit}; keep one")
                amounts[unit] = min(amounts[unit], amount)
        elif _is_misspelt(resource):
            faults.append(
                f"{resource[:80]!r} is not a resource; write one such as {names.GPU}, "
                f"{names.GPU_MEMORY} or a100.model.gpuslice.io/gpu"
            )
            lost.add(_name_and_model(resource)[1])
    return amounts, lost


def _amount(written: object, unit: Unit, scale: int) -> Fraction:
    if not isinstance(written, Quantity):
        raise QuotaError("write a quantity such as 30, 512Mi or 8Gi")
    number = parse_quantity(written)
    amount = number * scale
    if amount < 0:
        raise QuotaError(f"{written} is negative")
    if unit.measure is Measure.BYTES and scale == 1 and 0 < amount < MI:
        raise QuotaError(f"{written} is bytes; write a size such as 80Gi")
    if unit.measure is Measure.BYTES and scale > 1 and number >= GI:
        raise QuotaError(f"write a plain number, as it counts in {exact_bytes(scale)}")
    return min(amount, Fraction(_MAX_AMOUNT))
