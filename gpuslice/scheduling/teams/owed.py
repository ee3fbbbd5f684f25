"""Which teams borrow, and which are under a min. Only those that change are looked at again."""

from collections.abc import Sequence, Set

from gpuslice.domain.inventory import Gpu
from gpuslice.scheduling.promise import State
from gpuslice.scheduling.state.books import Books
from gpuslice.scheduling.teams.team import Team, Total, User


class Owed:
    def __init__(self, books: Books) -> None:
        self._books = books
        self._changed = books.teams.follow()
        self._tree: list[Team] = []
        self._gpus: Sequence[Gpu] = ()
        self._borrowers: set[Team] = set()
        self._under_min: set[Team] = set()

    def teams(self) -> Set[Team]:
        """The teams that have less than a min, while another borrows or room is reserved."""
        self._update()
        nominations = self._books.ledger.in_state(State.NOMINATED).values()
        vacancies = self._books.roster.vacancies
        if len(self._borrowers) > 1 or (
            self._under_min and (vacancies or any(it.preempted for it in nominations))
        ):
            return self._under_min
        return self._under_min - self._borrowers if self._borrowers else set()

    def _update(self) -> None:
        teams = self._books.teams
        teams.refresh()
        gpus = self._books.ledger.placer.charged_kinds() if teams else ()
        if self._tree is not teams.all or gpus != self._gpus:
            self._tree, self._gpus, self._borrowers, self._under_min = teams.all, gpus, set(), set()
            self._changed.clear()
            self._changed.update(teams.all)
        while self._changed:
            if isinstance(team := self._changed.pop(), User):
                continue
            least = team.quota.min.items()
            is_under = any(team.used(Total.STAYING, unit) < amount for unit, amount in least)
            borrows = any(map(team.borrows_on, gpus))
            (self._under_min.add if is_under and not team.children else self._under_min.discard)(
                team
            )
            (self._borrowers.add if borrows else self._borrowers.discard)(team)
