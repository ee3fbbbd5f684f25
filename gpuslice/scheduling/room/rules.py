"""Who may evict whom, and why.

One order ranks every claim: first what fits inside a team's min, and then priority. Each eviction
moves the cluster up in that order, so evictions end. The exception is a trade of one pod inside a
min for others of its team. That must leave the team as much inside, once a workload has been
evicted before.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from gpuslice.domain.marks import SYSTEM_CRITICAL
from gpuslice.domain.placement import SearchBudget
from gpuslice.domain.reasons import Reason
from gpuslice.domain.steps import Steps
from gpuslice.domain.victims import Allowances, Order
from gpuslice.scheduling.plan import Facts, Protection, Remedy
from gpuslice.scheduling.pods import PendingPod
from gpuslice.scheduling.promise import Promise, State
from gpuslice.scheduling.room.relocator import Relocator
from gpuslice.scheduling.state.books import Books
from gpuslice.scheduling.state.roster import Gang
from gpuslice.scheduling.teams.standing import Standing, standing_of
from gpuslice.scheduling.teams.team import Team

# The key of the allowance that each move draws on. No disruption budget has this name.
MOVES = "moves"
# For seeing which kinds of pod have room elsewhere.
_STEPS_FOR_LOOKS = 30_000


@dataclass
class Case:
    """One claim, on a fork of the books."""

    books: Books
    lead: PendingPod
    facts: Facts
    now: float
    # Whether no pod inside a min may be traded for another.
    strict: bool = False
    standings: dict[Team, Standing] = field(default_factory=dict)
    _holds_cards: dict[Gang, bool] = field(default_factory=dict)

    @property
    def team(self) -> Team | None:
        return self.books.teams.of(self.lead.spec)

    def team_of(self, uid: str, promise: Promise) -> Team | None:
        """Quotas are about GPUs, so a pod with no slice is in a team only by its gang."""
        if not promise.footprint.shares:
            if (gang := self.books.roster.gang_of(uid)) is None:
                return None
            if gang not in self._holds_cards:
                placed = self.books.roster.placed(gang).values()
                self._holds_cards[gang] = any(it.footprint.shares for it in placed)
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

    def judge(self, case: Case, uid: str, promise: Promise) -> Ground | Protection | None:
        """Of a bound pod. None if it is no concern of this rule's."""

    def accepts(self, case: Case, victims: dict[str, Promise]) -> Steps[bool]:
        """Of a whole plan, while the books show it as done."""
        yield from ()
        return True


class Priority(Rule):
    """A pod evicts lower priorities: its own team's, and those of pods in no team.

    A pod that is in no team itself takes only what teams have borrowed, unless it is critical.
    """

    def prepare(self, case: Case) -> Steps[None]:
        if team := case.team:
            yield from case.look_at([team] * (case.lead.spec.marks.workload in case.books.evicted))
        elif case.lead.spec.priority < SYSTEM_CRITICAL:
            yield from case.look_at(_borrowers(case))

    def judge(self, case: Case, uid: str, promise: Promise) -> Ground | Protection | None:
        if promise.priority >= case.lead.spec.priority:
            return None
        ours, theirs = case.team, case.team_of(uid, promise)
        if ours and theirs and ours is not theirs:
            return None
        if why := protection(case.books, uid, promise, case.now):
            return why
        ground = Ground(Reason.PREEMPTED, (1, promise.priority, 0))
        if theirs is None or case.lead.spec.priority >= SYSTEM_CRITICAL:
            return ground
        if theirs is ours:
            inside = theirs in case.standings and uid in case.standings[theirs].inside
            return Protection.MIN if case.strict and inside else ground
        return _if_borrowed(case, theirs, uid, ground)

    def accepts(self, case: Case, victims: dict[str, Promise]) -> Steps[bool]:
        if (team := case.team) is None:
            return (yield from _others_keep_their_mins(case, victims))
        return team not in case.standings or (yield from _keeps_its_min(case, team, victims))


class Reclaim(Rule):
    """A pod inside its team's min evicts what other teams have borrowed, at any priority."""

    def prepare(self, case: Case) -> Steps[None]:
        yield from case.look_at(_borrowers(case))

    def judge(self, case: Case, uid: str, promise: Promise) -> Ground | Protection | None:
        theirs = case.team_of(uid, promise)
        if theirs is None or theirs is case.team:
            return None
        if promise.priority >= SYSTEM_CRITICAL:
            return Protection.CRITICAL
        standing = case.standings.get(theirs, Standing())
        borrowed = uid in standing.level_of and uid not in standing.inside
        if why := protection(case.books, uid, promise, case.now, borrowed=borrowed):
            return why
        # Priorities of different teams do not compare, so each team's lowest counts the same.
        rank = standing.rank_of.get(standing.level_of.get(uid, (False, 0)), 0)
        return _if_borrowed(case, theirs, uid, Ground(Reason.RECLAIMED, (0, rank, 0)))

    def accepts(self, case: Case, victims: dict[str, Promise]) -> Steps[bool]:
        return (yield from _others_keep_their_mins(case, victims))


class Move(Rule):
    """A pod that has waited moves pods that consent, and that have room elsewhere."""

    def __init__(self, books: Books) -> None:
        self._relocator, self._looks = Relocator(books), SearchBudget(_STEPS_FOR_LOOKS)

    def judge(self, case: Case, uid: str, promise: Promise) -> Ground | Protection | None:
        replicas, gang = case.books.replicas, case.books.roster.gang_of(uid)
        can_move = self._relocator.is_replaceable(uid) and (replicas.gangs_may_move or not gang)
        if not can_move or replicas.rests(uid):
            return None
        if why := why_not_moved(case.books, uid, case.now):
            return why
        has_room = self._relocator.has_room_elsewhere(uid, self._looks)
        return Ground(Reason.MOVED, draws={MOVES: 1}) if has_room else None


class Reserve(Rule):
    """A pod that has waited lets others end by themselves. A gang waits for none more urgent."""

    def judge(self, case: Case, uid: str, promise: Promise) -> Ground | Protection | None:
        more_urgent = promise.priority > case.lead.spec.priority
        if more_urgent and case.lead.spec.membership:
            return None
        return Ground(None, (uid in case.books.ledger.leaving,))


def rules_for(remedy: Remedy, books: Books) -> Sequence[Rule]:
    match remedy:
        case Remedy.RECLAIM:
            return Reclaim(), Priority()
        case Remedy.PREEMPT:
            return (Priority(),)
        case Remedy.MOVE:
            return (Move(books),)
        case _:
            return (Reserve(),)


def protection(
    books: Books, uid: str, promise: Promise, now: float, *, borrowed: bool = False
) -> Protection | None:
    """What holds against every rule. A label that was added to a borrower gains it nothing."""
    if uid in books.ledger.leaving:
        return Protection.OVERDUE
    if books.teams.protects(promise) and (promise.marks.admitted or not borrowed):
        return Protection.LABEL
    team = books.teams.of(promise)
    least = team.quota.min_runtime if team else None
    least_seconds = books.patience.min_runtime if least is None else least
    young = least_seconds and now < promise.started + least_seconds
    return Protection.MIN_RUNTIME if young else None


def why_not_moved(books: Books, uid: str, now: float, *, asked: bool = False) -> Protection | None:
    """A request to move stands for consent, and for nothing else."""
    promise = books.ledger.in_state(State.BOUND)[uid]
    if promise.marks.pinned:
        return Protection.DO_NOT_DISRUPT
    consents = asked or books.replicas.consents(uid)
    return protection(books, uid, promise, now) or (None if consents else Protection.NO_CONSENT)


def _borrowers(case: Case) -> list[Team]:
    gpus, ours = case.books.ledger.placer.kinds(), case.team
    return [it for it in case.books.teams if it is not ours and any(map(it.borrows_on, gpus))]


def _if_borrowed(case: Case, team: Team, uid: str, ground: Ground) -> Ground | Protection:
    """A pod inside the min may go too, last, if as much of its own level's borrowing stays."""
    standing = case.standings.get(team)
    if standing is None or uid not in standing.level_of:
        return Protection.MIN
    level, inside = standing.level_of[uid], uid in standing.inside
    if inside and (case.strict or level not in standing.rank_of):
        return Protection.MIN
    return Ground(ground.reason, (*ground.order[:-1], inside), standing.draws_of[uid])


def _others_keep_their_mins(case: Case, victims: dict[str, Promise]) -> Steps[bool]:
    for team, standing in case.standings.items():
        traded = (victims[uid].marks.workload for uid in victims.keys() & standing.inside)
        again = team is not case.team and any(it in case.books.evicted for it in traded)
        if again and not (yield from _keeps_its_min(case, team, victims)):
            return False
    return True


def _keeps_its_min(case: Case, team: Team, victims: dict[str, Promise]) -> Steps[bool]:
    before = case.standings[team]
    if before.inside.isdisjoint(victims):
        return True
    return (yield from standing_of(case.books, team)).is_as_good_as(before)
