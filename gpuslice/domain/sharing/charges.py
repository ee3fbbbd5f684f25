"""What replicas, MIG instances and MPS shares cost a team.

Pods ask for these by NVIDIA's resources, and the kubelet picks the card. So where a node's cards
differ, the pod is charged for the one on which it would cost the most.
"""

from collections.abc import Iterable, Mapping
from fractions import Fraction
from functools import lru_cache
from typing import NamedTuple

from gpuslice.domain.demand import Partitions
from gpuslice.domain.inventory import Gpu, Inventory, Mode
from gpuslice.domain.sharing.portions import Portion, portion_of
from gpuslice.domain.sharing.profiles import profile_of
from gpuslice.domain.team_quota import Amounts, Measure, Unit


class Rate(NamedTuple):
    """What one of a resource is on a node."""

    gpu: Gpu
    portion: Portion


def rate_on(inventory: Inventory | None, resource: str) -> Rate | None:
    """None if it is none of the Device's cards, as where NVIDIA's plugin sells whole ones."""
    if inventory is None:
        return None
    cards = {gpu.uuid: gpu for gpu in inventory.gpus}
    kinds = dict.fromkeys(
        (cards[it.card], it.profile, it.replicas)
        for it in inventory.parts
        if it.resource == resource and it.card in cards
    )
    if not kinds and (profile := profile_of(resource)):
        cut = [gpu for gpu in inventory.gpus if gpu.mode in (Mode.MIG, Mode.MPS)]
        kinds = dict.fromkeys((gpu, profile, 1) for gpu in cut or inventory.gpus)
    rates = (Rate(gpu, portion_of(gpu, profile, replicas)) for gpu, profile, replicas in kinds)
    return max(rates, key=lambda it: it.portion.gpus, default=None)


def partition_charge(
    units: Iterable[Unit], partitions: Partitions, rates: Mapping[str, Rate]
) -> Amounts:
    amounts: Amounts = {}
    for unit in units:
        costs = (n * _cost(unit, it, rates[it]) for it, n in partitions if it in rates)
        if amount := sum(costs, Fraction()):
            amounts[unit] = amount
    return amounts


@lru_cache(maxsize=4_096)
def _cost(unit: Unit, resource: str, rate: Rate) -> Fraction:
    gpu, portion = rate
    if unit.measure is Measure.PARTITIONS:
        return Fraction(unit.model == resource)
    by_measure = {
        Measure.CARDS: 100 * portion.gpus,
        Measure.MEMORY_PERCENT: 100 * portion.memory,
        Measure.CORE_PERCENT: 100 * portion.core,
        Measure.BYTES: Fraction(int(gpu.memory_bytes * portion.memory)),
        Measure.SLICES: Fraction(1),
    }
    return by_measure[unit.measure] * unit.counts(gpu)
