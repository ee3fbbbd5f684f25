"""One account in the tree: a team, a team of teams, or one user of either."""

from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from enum import IntEnum, auto
from fractions import Fraction
from itertools import product
from math import inf
from typing import NamedTuple

from gpuslice.domain.inventory import Gpu
from gpuslice.domain.team_quota import CARDS, Amount, Amounts, TeamQuota, Unit

# No namespace or quota can have this name.
THE_REST = TeamQuota(name="(no quota)", namespaces=(), min={}, max={}, resources={})


class Total(IntEnum):
    # Every promise. This is what the max bounds.
    PROMISED = auto()
    # The same without reservations, which spend no min.
    CLAIMED = auto()
    # Of those, the pods that are not preemptible.
    PROTECTED = auto()
    BOUND = auto()
    # Bound, not leaving, and on cards that we know. Only this is ever taken back.
    STAYING = auto()


class Charge(NamedTuple):
    amounts: Amounts
    totals: tuple[Total, ...]
    # The pod's user in each team that caps users, from its own team upwards.
    users: tuple[str, ...]


class Team:
    def __init__(self, quota: TeamQuota, parent: "Team | None" = None) -> None:
        self.quota = quota
        # Itself and those above it, upwards.
        self.line: tuple[Team, ...] = (self, *(parent.line if parent else ()))
        self.capping = tuple(it for it in self.line if it.quota.user_max)
        self.children: list[Team] = []
        # Its place in the list of all teams.
        self.number = -1
        # What its sums count, and what its pods are charged in for the sake of all its accounts.
        self.units = frozenset({CARDS, *quota.units, *quota.max, *quota.user_max})
        self.charged_in: frozenset[Unit] = self.units.union(parent.charged_in if parent else ())
        # With the teams below it.
        self.sums: dict[Total, Amounts] = {it: {} for it in Total}
        # By UID, for its own pods.
        self.charges: dict[str, Charge] = {}
        self.users: dict[str, User] = {}
        # Of its own pods and those below it.
        self.last_start = -inf
        # The most that a sum was when a pod was last refused for it.
        self.refused_at: dict[tuple[Total, Unit], Amount] = {}
        # By model.
        self._floors: dict[str, list[Unit]] = {}

    def __str__(self) -> str:
        return f"team {self.quota.name}"

    def fork(self, parent: "Team | None") -> "Team":
        other = copy(self)
        other.line = (other, *(parent.line if parent else ()))
        other.capping = tuple(it for it in other.line if it.quota.user_max)
        other.sums = {total: sums.copy() for total, sums in self.sums.items()}
        other.children, other.charges, other.refused_at = [], self.charges.copy(), {}
        other.users = {name: User(other, name, it.sums) for name, it in self.users.items()}
        return other

    @property
    def parent(self) -> "Team | None":
        return self.line[1] if self.line[1:] else None

    @property
    def has_quota(self) -> bool:
        return self.quota is not THE_REST

    def subtree(self) -> Iterator["Team"]:
        yield self
        for child in self.children:
            yield from child.subtree()

    def accounts(self, users: tuple[str, ...]) -> tuple["Team", ...]:
        """All that a pod of these users is charged to."""
        if not users:
            return self.line
        for team, name in zip(self.capping, users, strict=True):
            if name not in team.users:
                team.users[name] = User(team, name)
        return (*self.line, *(it.users[name] for it, name in zip(self.capping, users, strict=True)))

    def add(self, amounts: Amounts, totals: Iterable[Total], times: int) -> None:
        own = [(unit, times * amount) for unit, amount in amounts.items() if unit in self.units]
        for sums, (unit, amount) in product(map(self.sums.__getitem__, totals), own):
            sums[unit] = sums.get(unit, 0) + amount

    def used(self, total: Total, unit: Unit) -> Amount:
        return self.sums[total].get(unit, 0)

    def fullness(self, total: Total, gpus: Iterable[Gpu]) -> Fraction | float:
        """Its use as a part of its min on these cards."""
        least = self.quota.min
        units = {unit for gpu in gpus for unit in self.floors_on(gpu) if least[unit]}
        return max((self.used(total, unit) / least[unit] for unit in units), default=inf)

    def floors_on(self, gpu: Gpu) -> list[Unit]:
        """The mins that a pod on this card must fit inside. With none, all is borrowed there."""
        if gpu.model not in self._floors:
            units = self.quota.guarantees(gpu)
            self._floors[gpu.model] = units if any(self.quota.min[it] for it in units) else []
        return self._floors[gpu.model]

    def borrows_on(self, gpu: Gpu) -> bool:
        units, least = self.floors_on(gpu), self.quota.min
        over = (self.used(Total.STAYING, unit) > least[unit] for unit in units)
        return bool(self.charges) and (any(over) or not units)

    def limits(
        self, users: tuple[str, ...], gpus: Iterable[Gpu] = (), inside_min: Sequence[Total] = ()
    ) -> list["Limit"]:
        """Each max, and its min on these cards for each sum that has to stay inside that."""
        accounts = self.accounts(users)
        limits = [Limit(it, Total.PROMISED, unit) for it in accounts for unit in it.quota.max]
        models = {it.model: it for it in gpus} if inside_min else {}
        for gpu, total in product(models.values(), inside_min):
            floors = [Limit(self, total, unit) for unit in self.floors_on(gpu)]
            limits += floors or [Limit(self, total, None)]
        return limits


class User(Team):
    """The pods that have no label for their user count as one user."""

    def __init__(self, team: Team, name: str, sums: dict[Total, Amounts] | None = None) -> None:
        most = team.quota.user_max
        super().__init__(TeamQuota(name=name, namespaces=(), min={}, max=most, resources={}))
        self.team = team
        self.sums |= {total: it.copy() for total, it in (sums or {}).items()}

    def __str__(self) -> str:
        name = self.quota.name or f"(no label {self.team.quota.user_label})"
        return f"user {name} of {self.team}"


class Limit(NamedTuple):
    team: Team
    total: Total
    # None is the lack of any min on a card.
    unit: Unit | None

    @property
    def is_max(self) -> bool:
        return self.total is Total.PROMISED

    @property
    def bound(self) -> Amount:
        amounts = self.team.quota.max if self.is_max else self.team.quota.min
        return amounts[self.unit] if self.unit else 0

    def is_passed_by(self, more: Amounts) -> bool:
        """A max that `more` does not draw on is no obstacle."""
        if self.unit is None:
            return True
        quota, used = self.team.quota, self.team.used(self.total, self.unit)
        if self.is_max:
            return self.unit in more and used + more[self.unit] > quota.max[self.unit]
        return used + more.get(self.unit, 0) > quota.min[self.unit]

    @property
    def holds(self) -> bool:
        return not (self.unit is None or self.is_passed_by({self.unit: 0}))

    def note_refusal(self) -> None:
        if self.unit:
            key, refused_at = (self.total, self.unit), self.team.refused_at
            refused_at[key] = max(refused_at.get(key, 0), self.team.used(*key))

    def __str__(self) -> str:
        if self.unit is None:
            return "none on these cards"
        return f"{self.unit}: {self.unit.describe(self.bound)}"
