"""Whether some cards can honour every team's min at once.

Each min is taken at the least that it could need, so what is found is certain.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction

from msgspec import Struct

from gpuslice.domain.inventory import Gpu
from gpuslice.domain.team_quota import Measure, TeamQuota, Unit

_MEMORY = {Measure.MEMORY_PERCENT, Measure.BYTES}
# What else a min of each measure takes. A card's worth may be asked for as the whole card.
_ALSO_TAKES = {
    Measure.CARDS: {Measure.CORE_PERCENT, *_MEMORY},
    Measure.MEMORY_PERCENT: _MEMORY,
    Measure.BYTES: _MEMORY,
}


class Overpromise(Struct, frozen=True):
    unit: Unit
    # By team, in that unit.
    mins: dict[str, Fraction]
    supply: Fraction

    @property
    def total(self) -> Fraction:
        return sum(self.mins.values(), Fraction())


class _Pool(Struct, frozen=True):
    """The cards that a unit counts."""

    # Their models. A model that no card has stands for itself.
    models: frozenset[str]
    # One card for all that are alike, and how many those are.
    cards: dict[Gpu, int]


def overpromises(quotas: Sequence[TeamQuota], gpus: Sequence[Gpu]) -> Iterator[Overpromise]:
    """At most one for all the cards, and one for each model that a min names."""
    units = {unit for quota in quotas for unit, amount in quota.min.items() if amount}
    pools, seen = _pools(units, gpus), set[frozenset[str]]()
    for model, pool in pools.items():
        if pool.models in seen:
            continue
        seen.add(pool.models)
        stated = {unit.measure for unit in units if pools[unit.model].models <= pool.models}
        for measure in filter(stated.__contains__, Measure):
            needs = ((it.name, _need(it, measure, pool, pools)) for it in quotas)
            supply = sum((_sold(measure, gpu) * n for gpu, n in pool.cards.items()), Fraction())
            found = Overpromise(Unit(measure, model), {k: v for k, v in needs if v}, supply)
            if found.total > supply:
                yield found
                break


def _pools(units: set[Unit], gpus: Sequence[Gpu]) -> dict[str, _Pool]:
    kinds = [(gpu.model, gpu.memory_bytes, gpu.capacity) for gpu in gpus]
    examples = dict(zip(kinds, gpus, strict=True))
    cards = {examples[kind]: count for kind, count in Counter(kinds).items()}
    pools = {}
    for model in sorted({"", *(unit.model for unit in units)}):
        counted = {gpu: n for gpu, n in cards.items() if Unit(Measure.CARDS, model).counts(gpu)}
        pools[model] = _Pool(frozenset({gpu.model for gpu in counted} or {model}), counted)
    return pools


def _need(quota: TeamQuota, measure: Measure, pool: _Pool, pools: Mapping[str, _Pool]) -> Fraction:
    """A team's mins of different cards add up. Those of the same cards lie inside each other."""
    own = [(unit, pools[unit.model]) for unit, amount in quota.min.items() if amount]
    needs: dict[frozenset[str], Fraction] = {}
    for unit, its in sorted(own, key=lambda it: len(it[1].models)):
        if its.models <= pool.models:
            inner = [models for models in needs if models & its.models]
            inside = sum(map(needs.pop, inner), Fraction())
            amount = _converted(Fraction(quota.min[unit]), unit.measure, measure, its)
            needs[its.models.union(*inner)] = max(inside, amount)
    return sum(needs.values(), Fraction())


def _converted(amount: Fraction, source: Measure, target: Measure, pool: _Pool) -> Fraction:
    """The least of `target` that an amount of `source` takes: it fills the cheapest cards first."""
    if source is target:
        return amount
    taken = Fraction()
    if target in _ALSO_TAKES.get(source, ()):
        sized = (gpu for gpu in pool.cards if _whole(source, gpu))
        rates = {gpu: Fraction(_whole(target, gpu), _whole(source, gpu)) for gpu in sized}
        for gpu in sorted(rates, key=rates.__getitem__):
            part = min(amount, _sold(source, gpu) * pool.cards[gpu])
            amount, taken = amount - part, taken + part * rates[gpu]
    return taken


def _whole(measure: Measure, gpu: Gpu) -> int:
    return gpu.memory_bytes if measure is Measure.BYTES else 100


def _sold(measure: Measure, gpu: Gpu) -> Fraction:
    """With overcommit. A whole card's worth needs both its compute and its memory."""
    amounts = {
        Measure.CARDS: min(gpu.core, gpu.memory_percent),
        Measure.MEMORY_PERCENT: gpu.memory_percent,
        Measure.CORE_PERCENT: gpu.core,
        Measure.BYTES: gpu.capacity.memory_bytes,
        Measure.SLICES: gpu.capacity.slots,
    }
    return Fraction(amounts[measure])
