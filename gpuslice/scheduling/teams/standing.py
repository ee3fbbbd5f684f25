"""Which of a team's pods fit inside its min. All the others are borrowed.

Pods fill the min in one order: those that are not preemptible, then by priority, and then the one
that has run the longest. One that does not fit wholly is passed over. A gang's minimum counts as
one pod, and each member beyond it as another.
"""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from gpuslice.domain.steps import Steps, batches, sorting
from gpuslice.domain.team_quota import Amounts, Unit
from gpuslice.scheduling.promise import Promise, State
from gpuslice.scheduling.state.books import Books
from gpuslice.scheduling.state.roster import Gang
from gpuslice.scheduling.teams.team import Team, Total

# Whether the pods are protected, and their priority.
Level = tuple[bool, int]
# When a pod started, which Kubernetes gives in whole seconds, and then its serial.
_Age = tuple[float, int]
_Draws = Mapping[Hashable, float]
# Amounts are floats here, since fractions would take too long. This much more still fits.
_SLACK = 1 + 1e-9
_PODS_PER_STEP = 500
_NO_AMOUNTS: Amounts = {}


class _Cost(NamedTuple):
    # Of each of the team's mins.
    amounts: Mapping[Unit, float]
    # Those that apply to the pod's cards. None if the team has no min on one of them.
    floors: set[Unit] | None
    draws: _Draws


@dataclass
class Standing:
    # By UID.
    level_of: dict[str, Level] = field(default_factory=dict)
    inside: set[str] = field(default_factory=set)
    # What each pod takes of the mins that apply to its cards, by team, level and unit.
    draws_of: dict[str, _Draws] = field(default_factory=dict)
    # By level and unit.
    guaranteed: dict[tuple[Level, Unit], float] = field(default_factory=dict)
    borrowed: dict[tuple[Level, Unit], float] = field(default_factory=dict)
    # For each level that has a borrower: how many such levels are below it.
    rank_of: dict[Level, int] = field(default_factory=dict)

    def is_as_good_as(self, other: "Standing") -> bool:
        """Whether as much is inside the min, with the higher levels counting first."""
        keys = self.guaranteed.keys() | other.guaranteed.keys()
        for key in sorted(keys, key=lambda it: (it[0], str(it[1])), reverse=True):
            ours, theirs = self.guaranteed.get(key, 0.0), other.guaranteed.get(key, 0.0)
            if max(ours, theirs) > min(ours, theirs) * _SLACK:
                return ours > theirs
        return True


def standing_of(books: Books, team: Team) -> Steps[Standing]:
    filling = _Filling(books, team)
    for level, firsts in (yield from filling.line_up()):
        oldest_first = yield from sorting(firsts, firsts.__getitem__, 10 * _PODS_PER_STEP)
        for some in batches(oldest_first, _PODS_PER_STEP):
            yield
            for uid in some:
                filling.add(level, uid)
    standing = filling.standing
    standing.rank_of = {level: rank for rank, level in enumerate(sorted(filling.borrowing))}
    standing.borrowed = {key: amount * _SLACK for key, amount in standing.borrowed.items()}
    return standing


class _Filling:
    def __init__(self, books: Books, team: Team) -> None:
        self.standing = Standing()
        self.borrowing: set[Level] = set()
        self._books = books
        self._team = team
        self._bound = books.ledger.in_state(State.BOUND)
        self._left = {unit: float(amount) * _SLACK for unit, amount in team.quota.min.items()}
        # Alike pods share these, or the garbage collector would pause a search for long.
        self._costs: dict[Hashable, tuple[Amounts, _Cost]] = {}
        # By its first member: a gang's minimum. By each member beyond that: that first one.
        self._together: dict[str, list[str]] = {}
        self._follows: dict[str, str] = {}

    def line_up(self) -> Steps[list[tuple[Level, dict[str, _Age]]]]:
        """Each level, the highest first, with when each of its pods started."""
        levels, gangs = dict[Level, dict[str, _Age]](), set[Gang]()
        self._books.teams.refresh()
        for some in batches(list(self._team.charges), _PODS_PER_STEP):
            yield
            for uid in filter(self._is_staying, some):
                if (gang := self._books.roster.gang_of(uid)) is None:
                    promise = self._bound[uid]
                    level = self._books.teams.protects(promise), promise.priority
                    levels.setdefault(level, {})[uid] = promise.started, promise.serial
                elif gang not in gangs:
                    gangs.add(gang)
                    for level, first, age in self._parts_of(gang):
                        levels.setdefault(level, {})[first] = age
        return sorted(levels.items(), key=lambda it: it[0], reverse=True)

    def add(self, level: Level, first: str) -> None:
        standing, uids = self.standing, self._together.get(first, [first])
        costs, left = [self._cost_of(uid, level) for uid in uids], self._left.copy()
        for unit, amount in (each for it in costs for each in it.amounts.items()):
            left[unit] -= amount
        fits = first not in self._follows or self._follows[first] in standing.inside
        fits = fits and all(
            it.floors is not None and all(left[unit] >= 0 for unit in it.floors) for it in costs
        )
        sums = standing.guaranteed if fits else standing.borrowed
        for uid, cost in zip(uids, costs, strict=True):
            standing.level_of[uid], standing.draws_of[uid] = level, cost.draws
            for unit in cost.floors or ():
                sums[level, unit] = sums.get((level, unit), 0.0) + cost.amounts[unit]
        if fits:
            standing.inside.update(uids)
            self._left = left
        else:
            self.borrowing.add(level)

    def _cost_of(self, uid: str, level: Level) -> _Cost:
        charge = self._team.charges.get(uid)
        charged = charge.amounts if charge else _NO_AMOUNTS
        # Alike slices of alike cards are charged the same object.
        if (key := (level, id(charged))) not in self._costs:
            floors = self._floors_of(self._bound[uid])
            amounts = {unit: float(charged.get(unit, 0)) for unit in self._left}
            draws: _Draws = {(self._team, level, unit): amounts[unit] for unit in floors or ()}
            self._costs[key] = charged, _Cost(amounts, floors, draws)
        return self._costs[key][1]

    def _is_staying(self, uid: str) -> bool:
        return Total.STAYING in self._team.charges[uid].totals

    def _parts_of(self, gang: Gang) -> Iterator[tuple[Level, str, _Age]]:
        """No member beyond the minimum counts as older than that."""
        roster, bound = self._books.roster, self._bound
        members = [uid for uid in roster.placed(gang) if uid in bound]
        members = [uid for uid in members if self._books.teams.of(bound[uid]) is self._team]
        spare, core, extras = roster.beyond_minimum(gang, members), list[str](), list[str]()
        for uid in sorted(members, key=lambda it: (is_leader(bound[it]), -bound[it].started)):
            (extras if spare[gang.members[uid].name] > 0 else core).append(uid)
            spare[gang.members[uid].name] -= 1
        level, age = self._level(members), max(map(self._age, core), default=(0.0, 0))
        if core:
            self._together[core[0]] = core
            self._follows |= dict.fromkeys(extras, core[0])
            yield level, core[0], age
        for uid in reversed(extras):
            yield level, uid, max(self._age(uid), age)

    def _age(self, uid: str) -> _Age:
        return self._bound[uid].started, self._bound[uid].serial

    def _level(self, uids: Sequence[str]) -> Level:
        teams, promises = self._books.teams, (self._bound[uid] for uid in uids)
        levels = (
            (teams.protects(it), it.priority) for it in promises if teams.has_cards(it.footprint)
        )
        return min(levels, default=(False, 0))

    def _floors_of(self, promise: Promise) -> set[Unit] | None:
        units = set[Unit]()
        for gpu in self._books.teams.gpus_of(promise.footprint) if self._left else ():
            if not (floors := self._team.floors_on(gpu)):
                return None
            units.update(floors)
        return units if self._left else None


def is_leader(promise: Promise) -> bool:
    """Of a gang, a member with no slice is a launcher or the like."""
    return promise.marks.leader or not (promise.footprint.shares or promise.footprint.partitions)
