"""Each team's place in line, kept up to date, so that a decision looks only at what has changed."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from gpuslice.domain.inventory import Gpu
from gpuslice.scheduling.teams.fairness import Fairness
from gpuslice.scheduling.teams.team import Team, Total, User
from gpuslice.scheduling.teams.usage import Teams

Numbers = NDArray[np.int64]


class Places:
    def __init__(self, teams: Teams, fairness: Fairness) -> None:
        self._teams = teams
        self._fairness = fairness
        self._changed = teams.follow()
        self._epoch = -1
        self._tree: list[Team] = []
        # For each depth and team: the number of the team at that depth above it, or else -1.
        self._above: Numbers = np.zeros((0, 0), np.int64)
        # By number, with a 0 at the end.
        self._loads = np.zeros(1)
        # By the models of a node: one card of each, and how full each team's min is there.
        self._fullness: dict[frozenset[str], tuple[Sequence[Gpu], NDArray[np.float64]]] = {}

    def of(self, numbers: Numbers, gpus: Sequence[Gpu]) -> NDArray[np.float64]:
        """A column for each team, to be compared from the top row down. The least goes first.

        Teams under their min go first, and the others by the loads from the top of the tree down.
        """
        self._update()
        models = {gpu.model: gpu for gpu in gpus}
        if (key := frozenset(models)) not in self._fullness:
            kinds = list(models.values())
            self._fullness[key] = kinds, np.array([_fullness(it, kinds) for it in self._tree])
        fullness = self._fullness[key][1][None, numbers]
        return np.concatenate([fullness, self._loads[self._above[:, numbers]]])

    def of_one(self, team: Team, total: Total, gpus: Sequence[Gpu]) -> tuple[float, ...]:
        loads = (self._fairness.load(it, total) for it in reversed(team.line))
        return min(float(team.fullness(total, gpus)), 1.0), *loads

    def _update(self) -> None:
        self._teams.refresh()
        if self._tree is not self._teams.all:
            self._tree = tree = self._teams.all
            self._above = np.full((max(len(it.line) for it in tree), len(tree)), -1)
            for team in tree:
                self._above[: len(team.line), team.number] = [it.number for it in team.line[::-1]]
            self._fullness.clear()
            self._changed.clear()
        if self._epoch != self._fairness.epoch:
            self._epoch = self._fairness.epoch
            self._loads = np.array(
                [*(self._fairness.load(it, Total.CLAIMED) for it in self._tree), 0]
            )
        while self._changed:
            if not isinstance(team := self._changed.pop(), User):
                self._loads[team.number] = self._fairness.load(team, Total.CLAIMED)
                for kinds, fullness in self._fullness.values():
                    fullness[team.number] = _fullness(team, kinds)


def _fullness(team: Team, gpus: Sequence[Gpu]) -> float:
    return min(float(team.fullness(Total.CLAIMED, gpus)), 1.0)
