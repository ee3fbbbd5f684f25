"""Who may evict whom, and why.

One order ranks every claim: first what fits inside a team's min, then the load between teams, and
priority within one. Each eviction moves the cluster up in that order, so evictions end. The
exception is a trade of one pod inside a min for others of its team. That must leave the team as
much inside, once a workload has been evicted before.
"""

from collections import Counter
from collections.abc import Hashable, Sequence
from math import ceil

from gpuslice.domain.marks import SYSTEM_CRITICAL
from gpuslice.domain.placement import SearchBudget
from gpuslice.domain.reasons import Reason
from gpuslice.domain.steps import Steps
from gpuslice.domain.team_quota import CARDS
from gpuslice.domain.victims import Allowances
from gpuslice.scheduling.patience import YOUNG_SECONDS
from gpuslice.scheduling.plan import Protection, Remedy
from gpuslice.scheduling.promise import Promise, State
from gpuslice.scheduling.room.case import Case, Ground, Rule
from gpuslice.scheduling.room.relocator import Relocator
from gpuslice.scheduling.state.books import Books
from gpuslice.scheduling.teams.claims import Giver, givers
from gpuslice.scheduling.teams.standing import Standing, standing_of
from gpuslice.scheduling.teams.team import Team, Total

# The key of the allowance that each move draws on. No disruption budget has this name.
MOVES = "moves"
# For seeing which kinds of pod have room elsewhere.
_STEPS_FOR_LOOKS = 30_000
_LAST = 1 << 32


class Unused(Rule):
    """Any pod evicts opportunistic ones, and then those that are past their idle timeout."""

    def prepare(self, case: Case) -> Steps[None]:
        self._takes_idle = (
            case.books.measurements.any_current and not case.lead.spec.marks.goes_last
        )
        yield from ()

    def judge(self, case: Case, uid: str, promise: Promise) -> Ground | Protection | None:
        books = case.books
        if promise.marks.spare_core and promise.footprint.shares:
            ground = Ground(Reason.DISPLACED, (-2, promise.priority, 0))
        elif self._takes_idle and is_idle(books, uid, promise, case.now):
            ground = Ground(Reason.IDLE, (-1, promise.priority, 0))
        else:
            return None
        return protection(books, uid, promise, case.now) or ground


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
        borrowers, fairness = _borrowers(case), case.books.fairness
        ours = case.team.line if case.team else ()
        # What these have borrowed is inside a min above them, and would be claimed back.
        self._covered = {
            team
            for team in borrowers
            if any(
                fairness.borrowed(it, Total.STAYING) <= 0 for it in team.line[1:] if it not in ours
            )
        }
        yield from case.look_at(borrowers)

    def judge(self, case: Case, uid: str, promise: Promise) -> Ground | Protection | None:
        theirs = case.team_of(uid, promise)
        if theirs is None or theirs is case.team:
            return None
        return _taken_back(case, theirs, uid, Reason.RECLAIMED, last=theirs in self._covered)

    def accepts(self, case: Case, victims: dict[str, Promise]) -> Steps[bool]:
        return (yield from _others_keep_their_mins(case, victims))


class Rebalance(Rule):
    """A pod under its team's fair share evicts what teams far over theirs have borrowed."""

    def prepare(self, case: Case) -> Steps[None]:
        assert case.team
        found = givers(case.books, case.team, case.cards, case.since, case.now)
        self._giver_of = {team: giver for giver in found for team in giver.team.subtree()}
        yield from case.look_at(it for it in _borrowers(case) if it in self._giver_of)

    def allowances(self, case: Case) -> Allowances:
        """A giver's last victim may be up to half beyond its excess, which `accepts` checks."""
        fairness = case.books.fairness
        return {
            team: giver.excess * (1 if case.strict else 2)
            if team is giver.team
            else fairness.borrowed(team, Total.STAYING)
            for team, giver in self._giver_of.items()
        }

    def judge(self, case: Case, uid: str, promise: Promise) -> Ground | Protection | None:
        theirs = case.team_of(uid, promise)
        if theirs is None or not (giver := self._giver_of.get(theirs)):
            return None
        ground = _taken_back(case, theirs, uid, Reason.REBALANCED)
        if isinstance(ground, Protection):
            return ground
        # A gang may have waited for hours to gather its room, however briefly it has run.
        is_long = promise.started + YOUNG_SECONDS < case.now or case.books.roster.gang_of(uid)
        if giver.only_young and is_long:
            return Protection.WORK
        # The teams in between keep their mins, as its own does by the ground's draws.
        between = theirs.line[1 : theirs.line.index(giver.team)]
        draws, cards = dict(ground.draws), _cards_of(case, theirs, promise)
        draws.update((team, cards) for team in (*between, giver.team))
        return ground._replace(draws=draws)

    def accepts(self, case: Case, victims: dict[str, Promise]) -> Steps[bool]:
        books, sizes = case.books, dict[Giver, Counter[Hashable]]()
        for uid, promise in victims.items():
            if team := books.teams.of(promise):
                gang = books.roster.gang_of(uid)
                together = gang if gang and not books.roster.placed(gang) else uid
                parts = sizes.setdefault(self._giver_of[team], Counter())
                parts[together] += ceil(_cards_of(case, team, promise))
        for giver, parts in sizes.items():
            if parts.total() - min(filter(None, parts.values()), default=0) / 2 > giver.excess:
                return False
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
        case Remedy.TAKE_UNUSED:
            return (Unused(),)
        case Remedy.RECLAIM:
            return Unused(), Reclaim(), Priority()
        case Remedy.PREEMPT:
            return Unused(), Priority()
        case Remedy.REBALANCE:
            return Unused(), Rebalance()
        case Remedy.END_BURST:
            return ()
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
    if promise.marks.spare_core:
        return None
    if books.teams.protects(promise) and (promise.marks.admitted or not borrowed):
        return Protection.LABEL
    team = books.teams.of(promise)
    least = team.quota.min_runtime if team else None
    least_seconds = books.patience.min_runtime if least is None else least
    young = least_seconds and now < promise.started + least_seconds
    return Protection.MIN_RUNTIME if young else None


def is_idle(books: Books, uid: str, promise: Promise, now: float) -> bool:
    """A member of a gang that has no slice is idle when all those with slices are."""
    if promise.footprint.shares:
        return bool(books.offers.idle_seconds(uid, promise, now))
    gang = books.roster.gang_of(uid)
    holders = books.offers.holders_in(gang) if gang else {}
    return bool(holders) and all(books.offers.idle_seconds(*it, now) for it in holders.items())


def why_not_moved(books: Books, uid: str, now: float, *, asked: bool = False) -> Protection | None:
    """A request to move stands for consent, and for nothing else."""
    promise = books.ledger.in_state(State.BOUND)[uid]
    if promise.marks.pinned:
        return Protection.DO_NOT_DISRUPT
    consents = asked or books.replicas.consents(uid)
    return protection(books, uid, promise, now) or (None if consents else Protection.NO_CONSENT)


def _borrowers(case: Case) -> list[Team]:
    gpus, ours = case.books.ledger.placer.charged_kinds(), case.team
    return [it for it in case.books.teams if it is not ours and any(map(it.borrows_on, gpus))]


def _cards_of(case: Case, team: Team, promise: Promise) -> float:
    return float(case.books.teams.charge_of(team, promise.footprint).get(CARDS, 0))


def _taken_back(
    case: Case, team: Team, uid: str, reason: Reason, *, last: bool = False
) -> Ground | Protection:
    promise = case.books.ledger.in_state(State.BOUND)[uid]
    if promise.priority >= SYSTEM_CRITICAL:
        return Protection.CRITICAL
    standing = case.standings.get(team) or Standing()
    borrowed = uid in standing.level_of and uid not in standing.inside
    if why := protection(case.books, uid, promise, case.now, borrowed=borrowed):
        return why
    # Priorities of different teams do not compare, so each team's lowest counts the same.
    rank = standing.rank_of.get(standing.level_of.get(uid, (False, 0)), 0)
    return _if_borrowed(case, team, uid, Ground(reason, (0, _LAST * last + rank, 0)))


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
