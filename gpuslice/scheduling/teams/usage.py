"""What each team has, beside its min and max.

Once any quota exists, the namespaces with none are one team with a min of 0. Their system-critical
pods are in no team, and nor is a namespace that is exempt.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import IntEnum, auto
from fractions import Fraction
from itertools import product
from math import inf
from typing import NamedTuple

from gpuslice.domain.footprint import Footprint
from gpuslice.domain.inventory import Gpu
from gpuslice.domain.marks import SYSTEM_CRITICAL
from gpuslice.domain.team_quota import Amounts, TeamQuota, Unit, charge
from gpuslice.scheduling.pods import UnboundPod
from gpuslice.scheduling.promise import Promise, State
from gpuslice.scheduling.state.ledger import Ledger

# No namespace can have this name.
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


@dataclass(eq=False)
class Team:
    quota: TeamQuota
    sums: dict[Total, Amounts] = field(default_factory=lambda: {it: {} for it in Total})
    # By pod: its charge, and the sums that have it.
    charges: dict[str, tuple[Amounts, tuple[Total, ...]]] = field(default_factory=dict)
    # The most that a sum was when a pod was last refused for it.
    refused_at: dict[tuple[Total, Unit], Fraction] = field(default_factory=dict)

    @property
    def has_quota(self) -> bool:
        return self.quota is not THE_REST

    def used(self, total: Total, unit: Unit) -> Fraction:
        return self.sums[total].get(unit) or Fraction()

    def fullness(self, total: Total, gpus: Iterable[Gpu]) -> Fraction | float:
        """Its use as a part of its min on these cards. The emptiest team is served first."""
        least = self.quota.min
        units = {unit for gpu in gpus for unit in self.quota.guarantees(gpu) if least[unit]}
        return max((self.used(total, unit) / least[unit] for unit in units), default=inf)

    def floors_on(self, gpu: Gpu) -> list[Unit]:
        """The mins that a pod on this card must fit inside. With none, all is borrowed there."""
        units = self.quota.guarantees(gpu)
        return units if any(self.quota.min[unit] for unit in units) else []

    def borrows_on(self, gpu: Gpu) -> bool:
        units, least = self.floors_on(gpu), self.quota.min
        over = (self.used(Total.STAYING, unit) > least[unit] for unit in units)
        return any(over) if units else bool(self.charges)

    def limits(self, gpus: Iterable[Gpu], inside_min: Iterable[Total] = ()) -> list["Limit"]:
        """Its max, and its min on these cards for each sum that has to stay inside that."""
        limits = [Limit(self, Total.PROMISED, unit) for unit in self.quota.max]
        for gpu, total in product(gpus, inside_min):
            floors = [Limit(self, total, unit) for unit in self.floors_on(gpu)]
            limits += floors or [Limit(self, total, None)]
        return limits


class Limit(NamedTuple):
    team: Team
    total: Total
    # None is the lack of any min on a card.
    unit: Unit | None

    @property
    def is_max(self) -> bool:
        return self.total is Total.PROMISED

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
        return not (self.unit is None or self.is_passed_by({self.unit: Fraction()}))

    def note_refusal(self) -> None:
        if self.unit:
            key, refused_at = (self.total, self.unit), self.team.refused_at
            refused_at[key] = max(refused_at.get(key, Fraction()), self.team.used(*key))

    def __str__(self) -> str:
        if self.unit is None:
            return "none on these cards"
        amounts = self.team.quota.max if self.is_max else self.team.quota.min
        return f"{self.unit}: {self.unit.describe(amounts[self.unit])}"


class Teams:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._teams: list[Team] = []
        self._by_namespace: dict[str, Team] = {}
        self._rest: Team | None = None
        self._exempt: frozenset[str] = frozenset()
        # By UID: the name of the team.
        self._charged_to: dict[str, str] = {}
        self._by_name: dict[str, Team] = {}

    def fork(self, ledger: Ledger) -> "Teams":
        other = Teams(ledger)
        other._exempt, other._charged_to = self._exempt, self._charged_to.copy()
        other._set(
            [
                Team(it.quota, {key: sums.copy() for key, sums in it.sums.items()}, {**it.charges})
                for it in self._teams
            ]
        )
        return other

    def __bool__(self) -> bool:
        return bool(self._teams)

    def __iter__(self) -> Iterator[Team]:
        self.refresh()
        return iter(self._teams)

    def set_quotas(self, quotas: Sequence[TeamQuota]) -> bool:
        """No two may have a namespace in common. False if nothing changed."""
        self.refresh()
        old, quotas = self._by_name, [*quotas, THE_REST] if quotas else []
        teams = [
            team if (team := old.get(it.name)) and team.quota == it else Team(it) for it in quotas
        ]
        changed, had_teams = {*teams} ^ {*self._teams}, bool(self._teams)
        for team in changed.intersection(self._teams):
            for uid in team.charges:
                del self._charged_to[uid]
        self._set(teams)
        namespaces = {namespace for team in changed for namespace in team.quota.namespaces}
        self._recharge(namespaces if had_teams else None)
        return bool(changed)

    def set_exempt(self, namespace: str, *, exempt: bool) -> bool:
        """False if nothing changed."""
        if changed := exempt != (namespace in self._exempt):
            self._exempt ^= {namespace}
            self._recharge({namespace})
        return changed

    def of(self, pod: UnboundPod | Promise) -> Team | None:
        """Ask again after any change."""
        if team := self._team_of(pod):
            self.refresh()
        return team

    def named(self, name: str) -> Team | None:
        self.refresh()
        return self._by_name.get(name)

    def are_rivals(self, one: UnboundPod | Promise, other: UnboundPod | Promise) -> bool:
        """Whether they are in different teams, between which priority counts for nothing."""
        ours, theirs = self._team_of(one), self._team_of(other)
        return bool(ours and theirs and ours is not theirs)

    def protects(self, pod: UnboundPod | Promise) -> bool:
        """Whether it is not preemptible. Without a quota, the label does nothing."""
        return pod.marks.protected and pod.namespace in self._by_namespace

    def name_of(self, pod: UnboundPod | Promise) -> str:
        """Empty unless a quota names its team."""
        team = self._by_namespace.get(pod.namespace)
        return team.quota.name if team else ""

    def has_quota(self, namespace: str) -> bool:
        return namespace in self._by_namespace

    def take_relieved(self) -> set[str]:
        """The namespaces of the teams that have less now than when a pod was refused."""
        relieved = set[str]()
        for team in self:
            if any(team.used(*key) < then for key, then in team.refused_at.items()):
                team.refused_at.clear()
                relieved.update(team.quota.namespaces)
        return relieved

    def charge_of(self, team: Team, footprint: Footprint) -> Amounts:
        shares = ((self._ledger.gpu(footprint.node, card), it) for card, it in footprint.shares)
        return charge(team.quota.units, shares)

    def gpus_of(self, footprint: Footprint) -> list[Gpu]:
        return [
            it for card, _ in footprint.shares if (it := self._ledger.gpu(footprint.node, card))
        ]

    def inside_min(self, pod: UnboundPod | Promise, *, confined: bool = False) -> list[Total]:
        """The sums that must stay inside the min when the pod starts."""
        return [Total.PROTECTED] * self.protects(pod) + [Total.CLAIMED] * confined

    def drawn_on(self, promises: Iterable[Promise], *, confined: bool = False) -> set[Limit]:
        limits = set[Limit]()
        for promise in promises:
            if team := self._team_of(promise):
                cost, totals = (
                    self.charge_of(team, promise.footprint),
                    self.inside_min(promise, confined=confined),
                )
                some = team.limits(self.gpus_of(promise.footprint), totals)
                limits.update(it for it in some if it.unit in cost or not it.is_max)
        return limits

    def are_within(self, limits: Iterable[Limit]) -> bool:
        self.refresh()
        return all(limit.holds for limit in limits)

    def refresh(self) -> None:
        if not self._ledger.touched:
            return
        # Alike pods have the same charge. Fractions are slow, so each is added once.
        changes, charges = Counter[tuple[Team, int, tuple[Total, ...]]](), dict[int, Amounts]()

        def count(team: Team, amounts: Amounts, totals: tuple[Total, ...], sign: int) -> None:
            charges[id(amounts)] = amounts
            changes[team, id(amounts), totals] += sign

        for uid in self._ledger.touched if self._teams else ():
            if (name := self._charged_to.pop(uid, None)) is not None:
                count(self._by_name[name], *self._by_name[name].charges.pop(uid), -1)
            promise = self._ledger.get(uid)
            counts = promise and promise.charged and promise.footprint.shares
            if promise and counts and (team := self._team_of(promise)):
                self._charged_to[uid] = team.quota.name
                team.charges[uid] = self.charge_of(team, promise.footprint), self._totals(promise)
                count(team, *team.charges[uid], 1)
        self._ledger.touched.clear()
        for (team, key, totals), times in changes.items():
            _add(team, charges[key], totals, times)

    def _set(self, teams: list[Team]) -> None:
        self._teams, self._by_name = teams, {team.quota.name: team for team in teams}
        self._by_namespace = {it: team for team in teams for it in team.quota.namespaces}
        self._rest = self._by_name.get(THE_REST.name)

    def _recharge(self, namespaces: Collection[str] | None) -> None:
        for state in State if self._teams and (namespaces is None or namespaces) else ():
            self._ledger.touched.update(
                uid
                for uid, it in self._ledger.in_state(state).items()
                if namespaces is None or it.namespace in namespaces
            )

    def _team_of(self, pod: UnboundPod | Promise) -> Team | None:
        if team := self._by_namespace.get(pod.namespace):
            return team
        outside = pod.priority >= SYSTEM_CRITICAL or pod.namespace in self._exempt
        return None if outside else self._rest

    def _totals(self, promise: Promise) -> tuple[Total, ...]:
        bound, footprint = promise.state is State.BOUND, promise.footprint
        known = bound and len(self.gpus_of(footprint)) == len(footprint.shares)
        counted = {
            Total.PROMISED: True,
            Total.CLAIMED: not promise.reserved,
            Total.PROTECTED: not promise.reserved and self.protects(promise),
            Total.BOUND: bound,
            Total.STAYING: known and promise.leaves_by is None,
        }
        return tuple(total for total, counts in counted.items() if counts)


def _add(team: Team, amounts: Amounts, totals: Iterable[Total], times: int) -> None:
    for sums in map(team.sums.__getitem__, totals):
        for unit, amount in amounts.items():
            sums[unit] = sums.get(unit, 0) + times * amount
