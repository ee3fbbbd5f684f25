"""What the kubelet counts and hands out: replicas, MIG instances and MPS shares."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from heapq import heappop, heappush

from msgspec import Struct

from gpuslice.domain import names
from gpuslice.domain.inventory import Gpu
from gpuslice.domain.quantity import GI
from gpuslice.domain.sharing.geometry import Layout, Piece
from gpuslice.domain.sharing.profiles import mps_gibibytes, resource_of
from gpuslice.formats.sharing_config import Rule
from gpuslice_nodeagent.hardware.mig import Instance
from gpuslice_nodeagent.kubelet.device_ids import device_of

# A resource and a device ID.
Key = tuple[str, str]


class Unit(Struct, frozen=True, kw_only=True, omit_defaults=True):
    resource: str
    id: str
    card: str
    piece: Piece | None = None
    # How many share its card or instance.
    replicas: int = 1
    one_only: bool = False
    # Under MPS only, its bytes and its percent of the threads.
    limits: tuple[int, int] | None = None

    @property
    def key(self) -> Key:
        return self.resource, self.id

    @property
    def device(self) -> str:
        return device_of(self.id)


def replica_units(gpu: Gpu, rule: Rule, instance: Instance | None = None) -> list[Unit]:
    count = rule.replicas
    return [
        Unit(
            resource=rule.advertised_as,
            id=f"{(instance or gpu).uuid}::{number}",
            card=gpu.uuid,
            piece=instance.piece if instance else None,
            replicas=count,
            one_only=rule.one_only,
            limits=(gpu.memory_bytes // count, 100 // count) if rule.mps else None,
        )
        for number in range(count)
    ]


def instance_units(gpu: Gpu, instance: Instance, rule: Rule | None, *, single: bool) -> list[Unit]:
    if rule:
        return replica_units(gpu, rule, instance)
    resource = names.NVIDIA_GPU if single else resource_of(instance.piece.profile)
    return [Unit(resource=resource, id=instance.uuid, card=gpu.uuid, piece=instance.piece)]


def share_units(gpu: Gpu, layout: Layout) -> list[Unit]:
    """Each share has the part of the threads that it has of the memory."""
    return [
        Unit(
            resource=resource_of(piece.profile),
            id=f"{gpu.uuid}::{piece.start}",
            card=gpu.uuid,
            piece=piece,
            one_only=True,
            limits=(size * GI, max(1, 100 * size // max(size, gpu.memory_bytes // GI))),
        )
        for piece in sorted(layout)
        for size in [mps_gibibytes(piece.profile)]
    ]


def succeeding(old: Iterable[Unit], new: Sequence[Unit], held: Collection[Key]) -> tuple[Unit, ...]:
    """`new`, but a device whose pods hold units that `new` lacks offers only those for now."""
    kept = [unit for unit in old if unit.key in held]
    limits = {unit.key: unit.limits for unit in new}
    blocked = {
        unit.device for unit in kept if unit.key not in limits or limits[unit.key] != unit.limits
    }
    return (
        *(unit for unit in kept if unit.device in blocked),
        *(unit for unit in new if unit.device not in blocked),
    )


def preferred(
    units: Mapping[str, Unit],
    available: Sequence[str],
    required: Sequence[str],
    count: int,
    *,
    packed: bool,
) -> list[str]:
    """Distinct devices while there are any, the least used first. `packed` fills the most used."""
    free = defaultdict[str, list[str]](list)
    for each in sorted(units.keys() & set(available) - set(required), reverse=True):
        free[device_of(each)].append(each)
    total = Counter(unit.device for unit in units.values())
    picked = Counter(map(device_of, required))

    def rank(device: str) -> tuple[int, int, int, str]:
        unit, left = units[free[device][-1]], len(free[device])
        used = (total[device] - left) * (-1 if packed else 1)
        if unit.limits and count > 1:
            # A container reaches one MPS daemon: such cards come last, and one should give all.
            return 1 if left + picked[device] >= count else 2, -picked[device], used, device
        return 0, 0 if packed else picked[device], used, device

    chosen, queue = list(required), sorted(map(rank, free))
    while queue and len(chosen) < count:
        device = heappop(queue)[-1]
        chosen.append(free[device].pop())
        picked[device] += 1
        if free[device]:
            heappush(queue, rank(device))
    return chosen


def reachable(units: Sequence[Unit]) -> list[Unit]:
    """Those that one container can use together: under MPS, one card's."""
    most = dict(Counter(unit.card for unit in units if unit.limits).most_common(1))
    return [unit for unit in units if not most or unit.card in most]


def objection(units: Sequence[Unit]) -> str | None:
    """Why one container may not have all these."""
    if len(units) == 1 or not any(unit.one_only for unit in units):
        return None
    is_share = units[0].piece and units[0].limits
    fix = "ask for a larger share" if is_share else "ask for 1, or clear failRequestsGreaterThanOne"
    return (
        f"the container asks for {len(units)} of {units[0].resource}, and the limit is 1: "
        f"more would not give it more of a shared card; {fix}"
    )
