"""How much of the spare room each team has for its weight, now and lately. That is its load.

Siblings are compared by load, from the top of the tree down. All amounts are in percent of a card.
"""

from collections.abc import Mapping
from copy import copy
from math import inf
from statistics import fmean
from typing import NamedTuple

from gpuslice.domain.past_use import PastUse, faded
from gpuslice.domain.team_quota import CARDS, in_cards
from gpuslice.scheduling.state.ledger import Ledger
from gpuslice.scheduling.teams.team import Team, Total
from gpuslice.scheduling.teams.usage import Teams

# How much past use counts, beside present use. Above 1, a team that has had all the spare for long
# enough has no share left, so that teams whose jobs each need all of it take turns.
PAST = 2.0
# Past use moves on in steps of this length, so that the order of teams holds still in between.
STEP_SECONDS = 60.0
# Teams with a weight of 0 come after all others, and are equal among themselves.
_NO_WEIGHT = 1e-6
_FORGOTTEN = 0.01


class Terms(NamedTuple):
    # At least the sum of its children's.
    least: float
    weight: float
    most: float


class _Memory(NamedTuple):
    past: float
    # What it has been borrowing since.
    since: float
    borrowing: float


class Fairness:
    def __init__(self, teams: Teams, ledger: Ledger, half_life: float) -> None:
        self._teams = teams
        self._ledger = ledger
        self._half_life = half_life
        self._changed = teams.follow()
        # By name, which outlasts an edit of the quota.
        self._memory: dict[str, _Memory] = {}
        self._now = 0.0
        self._tree: list[Team] = []
        self._card_bytes = 0.0
        self._terms: list[Terms] = []
        # Grows whenever every team's load may have changed.
        self._epoch = 0

    def fork(self, teams: Teams, ledger: Ledger) -> "Fairness":
        self._follow_the_tree()
        other = copy(self)
        other._teams, other._ledger, other._tree = teams, ledger, teams.all
        other._memory = self._memory.copy()
        return other

    @property
    def epoch(self) -> int:
        self._follow_the_tree()
        return self._epoch

    def terms(self, team: Team) -> Terms:
        if self._tree is not self._teams.all:
            self._follow_the_tree()
        return self._terms[team.number]

    def borrowed(self, team: Team, total: Total) -> float:
        """Negative while it is under its min."""
        return float(team.used(total, CARDS)) - self.terms(team).least

    def debt(self, team: Team) -> float:
        """What its past use counts for."""
        return PAST * self._past(team.quota.name, self._now)

    def load(self, team: Team, total: Total) -> float:
        """With one percent more. From -1 to 0 under its min, where the past does not count."""
        borrowed, (least, weight, _) = self.borrowed(team, total), self.terms(team)
        return borrowed / least if borrowed < 0 else (borrowed + 1 + self.debt(team)) / weight

    def advance(self, now: float) -> None:
        """Note who borrows what from now on."""
        self._teams.refresh()
        if now >= self._now + STEP_SECONDS:
            self._follow_the_tree()
            self._now, self._epoch = now, self._epoch + 1
            names = (it for it in self._memory if not self._teams.named(it))
            for name in list(names):
                self._set(name, 0.0, now)
        while self._changed:
            if (team := self._changed.pop()) is self._teams.named(team.quota.name):
                self._set(team.quota.name, max(self.borrowed(team, Total.BOUND), 0.0), now)

    def past_use(self, now: float) -> PastUse:
        pasts = ((name, self._past(name, now)) for name in self._memory)
        return PastUse(now, {name: past for name, past in pasts if past >= _FORGOTTEN})

    def restore(self, record: PastUse) -> None:
        """Since then, each team is taken to have borrowed what it does now."""
        self._teams.refresh()
        known: Mapping[str, float] = dict.fromkeys(self._memory, 0.0) | dict(record.borrowed)
        for name, past in known.items():
            team = self._teams.named(name)
            borrowing = max(self.borrowed(team, Total.BOUND), 0.0) if team else 0.0
            self._memory[name] = _Memory(past, record.at, borrowing)
        self._epoch += 1

    def _past(self, name: str, now: float) -> float:
        it = self._memory.get(name)
        return faded(it.past, it.borrowing, now - it.since, self._half_life) if it else 0.0

    def _set(self, name: str, borrowing: float, now: float) -> None:
        past, old = self._past(name, now), self._memory.get(name)
        if not borrowing and past < _FORGOTTEN:
            self._memory.pop(name, None)
        elif not old or old.borrowing != borrowing:
            self._memory[name] = _Memory(past, now, borrowing)

    def _follow_the_tree(self) -> None:
        """A quota in bytes is as many cards as the cluster's sizes of card make it, on average."""
        sizes = (
            {gpu.memory_bytes for gpu in self._ledger.placer.charged_kinds()} if self._teams else ()
        )
        card_bytes = fmean(sizes or [0])
        if self._tree is self._teams.all and card_bytes == self._card_bytes:
            return
        self._tree, self._card_bytes, self._epoch = self._teams.all, card_bytes, self._epoch + 1
        self._terms = terms = [Terms(0.0, 0.0, 0.0)] * len(self._tree)
        for team in reversed(self._tree):
            below = sum(terms[it.number].least for it in team.children)
            least, stated = max(in_cards(team.quota.min, card_bytes), below), team.quota.weight
            weight = in_cards(stated, card_bytes) if stated else least
            general = {unit: it for unit, it in team.quota.max.items() if not unit.model}
            most = in_cards(general, card_bytes) if general else inf
            terms[team.number] = Terms(least, max(weight, _NO_WEIGHT), most)
        self._changed.update(self._tree)
