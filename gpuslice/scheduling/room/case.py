"""One claim for room, and what a rule says of it."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from gpuslice.domain.reasons import Reason
from gpuslice.domain.steps import Steps
from gpuslice.domain.victims import Allowances, Order
from gpuslice.scheduling.plan import Facts, Protection
from gpuslice.scheduling.pods import PendingPod
from gpuslice.scheduling.promise import Promise
from gpuslice.scheduling.state.books import Books
from gpuslice.scheduling.state.roster import Gang
from gpuslice.scheduling.teams.standing import Standing, standing_of
from gpuslice.scheduling.teams.team import Team


@dataclass
class Case:
    """One claim, on a fork of the books."""

    books: Books
    lead: PendingPod
    facts: Facts
    now: float
    # The least that the claim comes to, in percent of a card, and since when it has waited.
    cards: float = 0.0
    since: float = 0.0
    # Whether no pod inside a min may be traded for another.
    strict: bool = False
    standings: dict[Team, Standing] = field(default_factory=dict)
    _holds_cards: dict[Gang, bool] = field(default_factory=dict)

    @property
    def team(self) -> Team | None:
        return self.books.teams.of(self.lead.spec)

    def team_of(self, uid: str, promise: Promise) -> Team | None:
        """Quotas are about GPUs, so a pod with no slice is in a team only by its gang."""
        has_cards = self.books.teams.has_cards
        if not has_cards(promise.footprint):
            if (gang := self.books.roster.gang_of(uid)) is None:
                return None
            if gang not in self._holds_cards:
                placed = self.books.roster.placed(gang).values()
                self._holds_cards[gang] = any(has_cards(it.footprint) for it in placed)
            if not self._holds_cards[gang]:
                return None
        return self.books.teams.of(promise)

    def look_at(self, teams: Iterable[Team]) -> Steps[None]:
        for team in teams:
            if team not in self.standings:
                self.standings[team] = yield from standing_of(self.books, team)


class Ground(NamedTuple):
    """On which a pod may go."""

    # None if it is only waited for.
    reason: Reason | None
    order: Order = ()
    draws: Allowances = {}


class Rule(Protocol):
    def prepare(self, case: Case) -> Steps[None]:
        """Work out what `judge` needs."""
        yield from ()

    def allowances(self, case: Case) -> Allowances:
        """What its grounds draw on, beyond what each team has borrowed."""
        return {}

    def judge(self, case: Case, uid: str, promise: Promise) -> Ground | Protection | None:
        """Of a bound pod. None if it is no concern of this rule's."""

    def accepts(self, case: Case, victims: dict[str, Promise]) -> Steps[bool]:
        """Of a whole plan, while the books show it as done."""
        yield from ()
        return True
