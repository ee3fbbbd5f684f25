"""What each team has, beside its min and max. A namespace with no quota is in no team."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from heapq import merge
from itertools import chain
from math import inf

from gpuslice.domain.footprint import Footprint
from gpuslice.domain.inventory import Gpu
from gpuslice.domain.team_quota import Amounts, TeamQuota, Unit, charge
from gpuslice.scheduling.pods import PendingPod
from gpuslice.scheduling.state.ledger import Ledger
from gpuslice.scheduling.state.promise import Promise, State


@dataclass(eq=False)
class Team:
    quota: TeamQuota
    # Every promise. This is what the max bounds.
    promised: Amounts = field(default_factory=dict)
    bound: Amounts = field(default_factory=dict)
    # Bound, not terminating, and on cards that we know. Only this is ever taken back.
    staying: Amounts = field(default_factory=dict)
    # By pod: its charge, and the sums that have it.
    charges: dict[str, tuple[Amounts, tuple[Amounts, ...]]] = field(default_factory=dict)
    # The most that was promised when a pod was last refused for the max.
    refused_at: Amounts = field(default_factory=dict)

    def fullness(self, used: Amounts, gpus: Iterable[Gpu]) -> Fraction | float:
        """Its use as a part of its min on these cards. The emptiest team is served first."""
        least = self.quota.min
        units = {unit for gpu in gpus for unit in self.quota.guarantees(gpu) if least[unit]}
        return max((used.get(unit, Fraction()) / least[unit] for unit in units), default=inf)

    def note_refusal(self, unit: Unit) -> None:
        sums = self.refused_at, self.promised
        self.refused_at[unit] = max(each.get(unit, Fraction()) for each in sums)

    def surplus(self, unit: Unit) -> Fraction:
        return self.staying.get(unit, Fraction()) - self.quota.min[unit]

    def floor_on(self, gpu: Gpu) -> Unit | None:
        """The min that bounds what can be taken back on a card: the one that it is most over."""
        units = self.quota.guarantees(gpu)
        return max(
            units, key=lambda unit: self.surplus(unit) / (self.quota.min[unit] or 1), default=None
        )

    def borrows_on(self, gpu: Gpu) -> bool:
        floor = self.floor_on(gpu)
        return self.surplus(floor) > 0 if floor else bool(self.charges)


Maxes = set[tuple[Team, Unit]]


class Teams:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._teams: list[Team] = []
        self._by_namespace: dict[str, Team] = {}
        self._charged_to: dict[str, Team] = {}

    def __bool__(self) -> bool:
        return bool(self._teams)

    def __iter__(self) -> Iterator[Team]:
        self.refresh()
        return iter(self._teams)

    def set_quotas(self, quotas: Sequence[TeamQuota]) -> set[str]:
        """No two may have a namespace in common. Returns the namespaces whose quota changed."""
        old = self._by_namespace
        self._teams = [
            team if (team := old.get(it.namespaces[0])) and team.quota == it else Team(it)
            for it in quotas
        ]
        self._by_namespace = {it: team for team in self._teams for it in team.quota.namespaces}
        changed = {
            it
            for it in {*old, *self._by_namespace}
            if old.get(it) is not self._by_namespace.get(it)
        }
        for state in State if changed else ():
            promises = self._ledger.in_state(state).items()
            self._ledger.touched.update(uid for uid, it in promises if it.namespace in changed)
        return changed

    def has(self, namespace: str) -> bool:
        return namespace in self._by_namespace

    def of(self, namespace: str) -> Team | None:
        """Ask again after any change."""
        if team := self._by_namespace.get(namespace):
            self.refresh()
        return team

    def take_relieved(self) -> set[str]:
        """The namespaces of the teams that have less now than when a pod was refused."""
        relieved = set[str]()
        for team in self:
            if any(team.promised.get(unit, 0) < then for unit, then in team.refused_at.items()):
                team.refused_at.clear()
                relieved.update(team.quota.namespaces)
        return relieved

    def are_rivals(self, one: str, other: str) -> bool:
        """Whether they are in different teams, between which priority counts for nothing."""
        ours, theirs = self._by_namespace.get(one), self._by_namespace.get(other)
        return bool(ours and theirs and ours is not theirs)

    def charge_of(self, team: Team, footprint: Footprint) -> Amounts:
        shares = ((self._ledger.gpu(footprint.node, card), it) for card, it in footprint.shares)
        return charge(team.quota.units, shares)

    def drawn_on(self, promises: Iterable[Promise]) -> Maxes:
        return {
            (team, unit)
            for promise in promises
            if (team := self._by_namespace.get(promise.namespace))
            for unit in self.charge_of(team, promise.footprint).keys() & team.quota.max
        }

    def are_within(self, maxes: Maxes) -> bool:
        self.refresh()
        return all(team.promised.get(unit, 0) <= team.quota.max[unit] for team, unit in maxes)

    def in_turn(self, pods: Iterable[PendingPod], gpus: Sequence[Gpu]) -> Iterable[PendingPod]:
        """Pods that come by rank, with those of the emptiest team before other teams'."""
        if not self._teams:
            return pods
        self.refresh()
        lines: dict[Team | None, list[PendingPod]] = {}
        for pod in pods:
            lines.setdefault(self._by_namespace.get(pod.spec.namespace), []).append(pod)
        teams = sorted(filter(None, lines), key=lambda it: it.fullness(it.promised, gpus))
        in_teams = chain.from_iterable(lines[team] for team in teams)
        return merge(lines.get(None, ()), in_teams, key=lambda pod: pod.rank)

    def refresh(self) -> None:
        for uid in self._ledger.touched if self._teams or self._charged_to else ():
            if old := self._charged_to.pop(uid, None):
                _add(*old.charges.pop(uid), -1)
            promise = self._ledger.get(uid)
            counts = promise and promise.charged and promise.footprint.shares
            if promise and counts and (team := self._by_namespace.get(promise.namespace)):
                self._charged_to[uid] = team
                entry = self.charge_of(team, promise.footprint), self._sums(team, promise)
                team.charges[uid] = entry
                _add(*entry, 1)
        self._ledger.touched.clear()

    def _sums(self, team: Team, promise: Promise) -> tuple[Amounts, ...]:
        if promise.state is not State.BOUND:
            return (team.promised,)
        known = all(self._ledger.gpu(promise.node, card) for card, _ in promise.footprint.shares)
        if promise.terminating or not known:
            return team.promised, team.bound
        return team.promised, team.bound, team.staying


def _add(amounts: Amounts, sums: Iterable[Amounts], sign: int) -> None:
    for total in sums:
        for unit, amount in amounts.items():
            total[unit] = total.get(unit, 0) + sign * amount
