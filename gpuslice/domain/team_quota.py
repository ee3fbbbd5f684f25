"""A team's min and max, and what a slice costs it.

A slice is charged from the card that it is on, so that one budget counts every spelling.
"""

from collections.abc import Iterable, Mapping
from enum import Enum, auto
from fractions import Fraction
from functools import lru_cache
from math import ceil, inf

from msgspec import Struct
from msgspec.structs import force_setattr, replace

from gpuslice.domain.demand import names_model
from gpuslice.domain.inventory import UNLIMITED, Gpu, Share
from gpuslice.domain.quantity import (
    exact_bytes,
    readable_bytes,
)

ANY_NAMESPACE = "*"
# Exact. Most are whole, and an int adds up many times faster than a Fraction.
Amount = int | Fraction


class Measure(Enum):
    # In percent of a card: the larger of a slice's parts of its compute and its memory.
    CARDS = auto()
    MEMORY_PERCENT = auto()
    CORE_PERCENT = auto()
    BYTES = auto()
    SLICES = auto()
    # Of one profile of MIG or MPS. The unit has that resource in place of a model.
    PARTITIONS = auto()


class Unit(Struct, frozen=True, cache_hash=True):
    measure: Measure
    # Only cards of this model count, if it is given.
    model: str = ""

    def counts(self, gpu: "Gpu | _Kind | None") -> bool:
        """A card that no Device lists may be of any model."""
        if self.measure is Measure.PARTITIONS:
            return False
        return not self.model or gpu is None or names_model([self.model], gpu.model)

    def at_most(self, amount: Amount, gpus: Iterable[Gpu]) -> Share:
        """No slices of these cards that cost this much add up to more."""
        size = max((gpu.memory_bytes for gpu in gpus), default=0)
        whole, memory_bytes = int(amount), -(-amount * size // 100)
        bounds = {
            Measure.CARDS: {"core": whole, "memory_bytes": memory_bytes},
            Measure.MEMORY_PERCENT: {"memory_bytes": memory_bytes},
            Measure.CORE_PERCENT: {"core": whole},
            Measure.BYTES: {"memory_bytes": whole},
            Measure.SLICES: {"slots": whole},
        }
        return replace(UNLIMITED, **bounds[self.measure])

    def describe(self, amount: Amount) -> str:
        if self.measure is Measure.BYTES:
            return readable_bytes(int(amount))
        number = amount if self.measure in (Measure.SLICES, Measure.PARTITIONS) else amount / 100
        return f"{float(number):,.2f}".rstrip("0").rstrip(".")

    def __str__(self) -> str:
        return f"{self.model} {_NOUNS[self.measure]}".strip()


Amounts = dict[Unit, Amount]
CARDS = Unit(Measure.CARDS)

_NOUNS = {
    Measure.CARDS: "cards",
    Measure.MEMORY_PERCENT: "cards of memory",
    Measure.CORE_PERCENT: "cards of compute",
    Measure.BYTES: "memory",
    Measure.SLICES: "slices",
    Measure.PARTITIONS: "partitions",
}


class TeamQuota(Struct, frozen=True, kw_only=True):
    name: str
    # Their pods are charged to it unless they name another team. ANY_NAMESPACE is all the others.
    namespaces: tuple[str, ...]
    min: Amounts
    max: Amounts
    # As the quota spells them: each one's unit, and how much of that one of it is.
    resources: Mapping[str, tuple[Unit, int]]
    # Those that it names and we leave to others, such as cpu.
    ignored: tuple[str, ...] = ()
    # For how many seconds a pod that has started is no victim. None leaves it to the extender.
    min_runtime: int | None = None
    # After how many idle seconds its pods' slices, and those of the teams below it, are on offer.
    idle_timeout: int = 0
    # The name of the team above it, or empty at the top of the tree.
    parent: str = ""
    # Whether pods may name it in a label. While no team is so, those labels do nothing.
    nameable: bool = False
    # The namespaces beside its own whose pods may name it, or ANY_NAMESPACE.
    # None opens a team with no namespace to the namespaces that have no team.
    open_to: frozenset[str] | None = None
    # Its part of the spare room, against its siblings'. None takes its min.
    weight: Amounts | None = None
    # The label that tells its users apart, and the max of each.
    user_label: str = ""
    user_max: Amounts = {}

    def __post_init__(self) -> None:
        for name in ("min", "max", "user_max"):
            force_setattr(self, name, _simplest(getattr(self, name)))

    @property
    def units(self) -> set[Unit]:
        return {unit for unit, _ in self.resources.values()}

    def is_open_to(self, namespace: str, *, has_team: bool) -> bool:
        """Whether a pod there may name it. `has_team` is whether any quota has the namespace."""
        if namespace in self.namespaces:
            return True
        if self.open_to is None:
            return not (self.namespaces or has_team)
        return not self.open_to.isdisjoint((namespace, ANY_NAMESPACE))

    def guarantees(self, gpu: Gpu) -> list[Unit]:
        """The mins that apply to a card: those of its model, or else those of all cards."""
        units = [unit for unit in self.min if unit.counts(gpu)]
        return [unit for unit in units if unit.model] or units

    def status_used(self, used: Amounts) -> dict[str, str]:
        return {
            resource: _quantity(Fraction(used.get(unit, 0), scale), unit, scale)
            for resource, (unit, scale) in self.resources.items()
        }


def charge(units: Iterable[Unit], shares: Iterable[tuple[Gpu | None, Share]]) -> Amounts:
    """Alike slices get the same object, which must not be changed."""
    slices = tuple([(_kind_of(gpu), share) for gpu, share in shares])
    return _charge(tuple(units), slices)


def in_cards(amounts: Amounts, card_bytes: float) -> float:
    """Roughly, in percent of a card. The tightest measure counts, and models add up."""
    by_model: dict[str, float] = {}
    for unit, amount in amounts.items():
        if unit.measure is Measure.PARTITIONS:
            continue
        scale = {Measure.BYTES: 100 / (card_bytes or inf), Measure.SLICES: 100}.get(unit.measure, 1)
        by_model[unit.model] = min(by_model.get(unit.model, inf), float(amount) * scale)
    return max(by_model.pop("", 0.0), sum(by_model.values()))


def first_over(limits: Amounts, used: Amounts, more: Amounts) -> Unit | None:
    """A limit that `more` would pass. One that it does not draw on is no obstacle."""
    over = (unit for unit in limits if unit in more)
    return next((unit for unit in over if used.get(unit, 0) + more[unit] > limits[unit]), None)


class _Kind(Struct, frozen=True, gc=False):
    """All that the cost of a slice takes from its card."""

    model: str
    memory_bytes: int
    slots: int


def _kind_of(gpu: Gpu | None) -> _Kind | None:
    return _Kind(gpu.model, gpu.memory_bytes, gpu.capacity.slots) if gpu else None


@lru_cache(maxsize=4_096)
def _charge(units: tuple[Unit, ...], slices: tuple[tuple[_Kind | None, Share], ...]) -> Amounts:
    amounts = {
        unit: sum(
            (_cost(unit.measure, gpu, share) for gpu, share in slices if unit.counts(gpu)),
            Fraction(),
        )
        for unit in units
    }
    return _simplest({unit: amount for unit, amount in amounts.items() if amount})


def _simplest(amounts: Mapping[Unit, Amount]) -> Amounts:
    return {unit: int(it) if it.denominator == 1 else it for unit, it in amounts.items()}


def _cost(measure: Measure, gpu: _Kind | None, share: Share) -> Fraction:
    size = gpu.memory_bytes if gpu else 0
    if gpu and size and share.slots >= gpu.slots:  # No other container can use the card.
        share = Share(100, size, 1)
    match measure:
        case Measure.CARDS:
            return max(Fraction(share.core), _percent(share.memory_bytes, size))
        case Measure.MEMORY_PERCENT:
            return _percent(share.memory_bytes, size)
        case Measure.CORE_PERCENT:
            return Fraction(share.core)
        case Measure.BYTES:
            return Fraction(share.memory_bytes)
        case Measure.SLICES | Measure.PARTITIONS:
            return Fraction(share.slots)


def _percent(part: int, size: int) -> Fraction:
    if not size:
        return Fraction(100)
    exact = Fraction(100 * part, size)
    # Each container's percentage was rounded down to a whole byte.
    whole = ceil(exact)
    return Fraction(whole) if (whole - exact) * size < 100 * 100 else exact


def _quantity(amount: Fraction, unit: Unit, scale: int) -> str:
    if unit.measure is Measure.BYTES and scale == 1:
        return exact_bytes(int(amount))
    return str(amount) if amount.denominator == 1 else f"{ceil(amount * 1000)}m"
