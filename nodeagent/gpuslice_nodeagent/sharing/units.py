"""What the kubelet counts and hands out: replicas, MIG instances and MPS shares."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence

from msgspec import Struct

from gpuslice.domain.inventory import Gpu
from gpuslice.domain.quantity import GI
from gpuslice.domain.sharing.config import Rule
from gpuslice.domain.sharing.geometry import Layout, Piece
from gpuslice.domain.sharing.profiles import mps_gibibytes, resource_of
from gpuslice_nodeagent.hardware.mig import Instance
from gpuslice_nodeagent.kubelet.device_ids import device_of

# A resource and a device ID.
Key = tuple[str, str]


class Unit(Struct, frozen=True, kw_only=True, omit_defaults=True):
    resource: str
    id: str
    card: str
    piece: Piece | None = None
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
            one_only=rule.one_only,
            limits=(gpu.memory_bytes // count, 100 // count) if rule.mps else None,
        )
        for number in range(count)
    ]


def instance_units(gpu: Gpu, instance: Instance, rule: Rule | None) -> list[Unit]:
    if rule:
        return replica_units(gpu, rule, instance)
    resource = resource_of(instance.piece.profile)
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
    """One unit on each of the least used devices, or with `packed` the most used."""
    free = Counter(device_of(each) for each in available if each in units)
    total = Counter(unit.device for unit in units.values())
    first = {device_of(each): each for each in sorted(available, reverse=True) if each in units}
    others = sorted(
        first.keys() - set(map(device_of, required)),
        key=lambda device: ((total[device] - free[device]) * (-1 if packed else 1), device),
    )
    return [*required, *(first[device] for device in others[: max(0, count - len(required))])]


def objection(units: Sequence[Unit]) -> str | None:
    """Why one container cannot have all these."""
    asked = f"the container asks for {len(units)} of {units[0].resource}"
    if len(units) > 1 and any(unit.one_only for unit in units):
        return f"{asked}, and the limit is 1: more would not give it more of a shared card"
    if (distinct := len({unit.device for unit in units})) < len(units):
        return f"{asked}, but the free replicas are on only {distinct} distinct card(s)"
    return None
