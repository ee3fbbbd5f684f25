"""The candidates of a search: the pods that its rules let go, and what each would cost.

The cheapest go first. In order of weight, a search spares: the pods of a Job that has its own
terms, a node on which a victim is overdue, what its rule ranks higher, whole gangs, leaders, and
the work that would be lost.
"""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum

from msgspec.structs import replace

from gpuslice.domain.inventory import Share
from gpuslice.domain.quantity import MI
from gpuslice.domain.reasons import Reason
from gpuslice.domain.steps import Steps, batches, sorting
from gpuslice.domain.victims import Allowances, Candidate, Order
from gpuslice.scheduling.plan import Protection
from gpuslice.scheduling.promise import Promise, State
from gpuslice.scheduling.room.case import Case, Ground, Rule
from gpuslice.scheduling.room.long_work import LongWork
from gpuslice.scheduling.room.obstacles import Obstacles
from gpuslice.scheduling.state.roster import Gang
from gpuslice.scheduling.teams.standing import is_leader

# What any restart costs, in seconds of a whole card's work.
_RESTART_SECONDS = 60
# Costs are sums of parts, each of which outweighs all of those after it.
_WORK, _SERIALS = 1 << 80, 1 << 61
_ONE_POD, _MORE_URGENT = 1 << 48, 1 << 32
_PODS_PER_STEP = 200


class Grade(IntEnum):
    WORKER = 0
    LEADER = 1
    WHOLE_GANG = 2


@dataclass(frozen=True)
class _Members:
    """A gang as the search found it."""

    placed: Mapping[str, Promise]
    # By UID: the allowance that a member draws on if it goes alone.
    spare_of: Mapping[str, Hashable]


class Victims:
    def __init__(self, case: Case, rules: Sequence[Rule], obstacles: Obstacles) -> None:
        self.protected: dict[str, Protection] = {}
        # What each budget allows, each team has borrowed, and each gang has beyond its minimum.
        self.allowances = dict[Hashable, float](case.facts.budgets.allowed.items())
        for team, standing in case.standings.items():
            self.allowances |= {(team, *key): it for key, it in standing.borrowed.items()}
        for rule in rules:
            self.allowances.update(rule.allowances(case))
        self._case = case
        self._rules = rules
        self._obstacles = obstacles
        self._ledger, self._roster = case.books.ledger, case.books.roster
        self._own_gang = self._roster.gang_of(case.lead.uid)
        self._stuck = {promise.node for promise in self._ledger.leaving.values()}
        self._long_work = LongWork(case)
        self._alone: dict[str, Candidate | None] = {}
        self._reasons: dict[str, Reason | None] = {}
        self._members: dict[Gang, _Members] = {}
        self._whole: dict[Gang, Candidate | None] = {}

    def prepare(self) -> Steps[None]:
        return self._long_work.measure_turnover()

    def reason_of(self, uid: str) -> Reason | None:
        return self._reasons.get(uid)

    def cheapest_first(self, uids: Sequence[str]) -> Steps[list[str]]:
        """Those of the pods that may go, with no regard to their gangs."""
        candidates = list[Candidate]()
        for some in batches(uids, _PODS_PER_STEP):
            yield
            candidates += filter(None, map(self.alone, some))
        return [it.uid for it in (yield from sorting(candidates, price_of, 10 * _PODS_PER_STEP))]

    def on(self, node: str, allowances: Allowances) -> Steps[list[list[Candidate]]]:
        """The sets to choose from. A gang that can spare only some of its members here is in two.

        A set is left out if it lacks a pod that must go.
        """
        groups: dict[Gang | None, list[str]] = {}
        for uid in list(self._ledger.promises_on(node)):
            if uid not in self._alone:
                yield
                self.alone(uid)
            groups.setdefault(self._gang_of(uid), []).append(uid)
        shrinking = [(it, [it.uid]) for it in map(self.alone, groups.pop(None, ())) if it]
        ending = shrinking.copy()
        for gang, uids in groups.items():
            assert gang
            yield
            alone = [(it, [it.uid]) for uid in uids if (it := self._member(gang, uid, allowances))]
            drawn = Counter(self._members_of(gang).spare_of[it.uid] for it, _ in alone)
            if len(alone) == len(uids) and all(allowances[it] >= n for it, n in drawn.items()):
                together = alone
            else:
                whole = self._whole_of(gang)
                going = self._rest_of(gang) if whole else {}
                together = [(whole, [it for it in uids if it in going])] if whole else alone
            shrinking += alone or together
            ending += together
        must_go = self._obstacles.in_the_way(node)
        return [
            [self._here(candidate, uids, must_go) for candidate, uids in some]
            for some in ([shrinking] if shrinking == ending else [shrinking, ending])
            if must_go.issubset(uid for _, uids in some for uid in uids)
        ]

    def anywhere(self, uid: str, allowances: Allowances) -> Candidate | None:
        """The least that goes with the pod."""
        if gang := self._gang_of(uid):
            return self._member(gang, uid, allowances) or self._whole_of(gang)
        return self.alone(uid)

    def pods_of(self, candidate: Candidate) -> Mapping[str, Promise]:
        """With a whole gang goes the room that is kept for its missing members."""
        if gang := self.whole_gang(candidate):
            return self._rest_of(gang)
        promise = self._ledger.get(candidate.uid)
        return {candidate.uid: promise} if promise else {}

    def whole_gang(self, candidate: Candidate) -> Gang | None:
        is_whole = candidate.order[-1] == Grade.WHOLE_GANG
        return self._roster.gang_of(candidate.uid) if is_whole else None

    def _gang_of(self, uid: str) -> Gang | None:
        """Unless the pod is only waited for, or its gang has no minimum to speak of."""
        gang = self._roster.gang_of(uid) or self._roster.vacancies.get(uid)
        waited_for = uid in self._reasons and self._reasons[uid] is None
        if gang is None or gang is self._own_gang or waited_for:
            return None
        alone = self._members_of(gang).placed.keys() == {uid}
        return None if alone and gang not in self._roster.vacancies.values() else gang

    def alone(self, uid: str) -> Candidate | None:
        """With no regard to its gang."""
        if uid not in self._alone:
            self._alone[uid] = self._judge(uid)
        return self._alone[uid]

    def _judge(self, uid: str) -> Candidate | None:
        case, promise = self._case, self._ledger.in_state(State.BOUND).get(uid)
        if promise is None or (self._own_gang and self._roster.gang_of(uid) is self._own_gang):
            return None
        for rule in self._rules:
            if (verdict := rule.judge(case, uid, promise)) is not None:
                break
        else:
            return None
        budget, facts = case.facts.budgets.of.get(uid), case.facts.nodes.get(promise.node)
        if isinstance(verdict, Ground) and verdict.reason:
            takes_back = verdict.reason.takes_back
            if facts and uid in facts.must_stay:
                verdict = Protection.NEEDED
            elif budget and self.allowances.get(budget, 0) < 1:
                verdict = Protection.BUDGET
            elif takes_back and self._long_work.spares_pod(uid, promise):
                verdict = Protection.WORK
            elif budget:
                verdict = verdict._replace(draws={**verdict.draws, budget: 1})
        if isinstance(verdict, Protection):
            self.protected[uid] = verdict
        if not isinstance(verdict, Ground):
            return None
        self._reasons[uid] = verdict.reason
        order, cost = self._price(uid, promise, verdict)
        return Candidate(uid=uid, order=order, cost=cost, draws=verdict.draws)

    def _price(self, uid: str, promise: Promise, ground: Ground) -> tuple[Order, int]:
        job = self._case.books.replicas.jobs.get(promise.marks.workload)
        own_terms = bool(ground.reason and job and job.own)
        if ground.reason in (None, Reason.MOVED):
            # The fewest, and the less memory a pod has filled, the sooner it runs again.
            size = sum(share.memory_bytes for _, share in promise.footprint.shares) // MI
            more_urgent = promise.priority > self._case.lead.spec.priority
            return (own_terms, *ground.order, 0), _ONE_POD + _MORE_URGENT * more_urgent + size
        leads = is_leader(promise) if self._roster.gang_of(uid) else promise.marks.leader
        order = own_terms, promise.node in self._stuck, *ground.order, int(Grade(leads))
        seconds = max(self._case.now - promise.started, 0)
        work = int(self._case.books.teams.cards_of(uid, promise) * seconds)
        work += 100 * _RESTART_SECONDS
        return order, work * _WORK + _SERIALS - promise.serial

    def _members_of(self, gang: Gang) -> _Members:
        if gang not in self._members:
            placed = self._roster.placed(gang)
            spare = self._roster.beyond_minimum(gang, placed)
            spare_of = {uid: (gang, gang.members[uid].name) for uid in placed}
            self.allowances |= {key: spare[key[1]] for key in spare_of.values()}
            self._members[gang] = _Members(placed, spare_of)
        return self._members[gang]

    def _member(self, gang: Gang, uid: str, allowances: Allowances) -> Candidate | None:
        """As one that the gang can spare. Another team's borrows nothing without a slice."""
        members, candidate = self._members_of(gang), self.alone(uid)
        if candidate is None or uid not in members.placed or allowances[members.spare_of[uid]] < 1:
            return None
        if self._reasons[uid] is Reason.MOVED:  # A gang moves whole.
            return None
        has_cards = self._case.books.teams.has_cards(members.placed[uid].footprint)
        if self._is_taken_back(uid) and not has_cards:
            return None
        return replace(candidate, draws={**candidate.draws, members.spare_of[uid]: 1})

    def _rest_of(self, gang: Gang) -> dict[str, Promise]:
        """A label on one member must not keep what the others have borrowed."""
        placed = self._members_of(gang).placed
        reclaimed = any(map(self._is_taken_back, placed))
        staying = {it for it in placed if reclaimed and self.protected.get(it) is Protection.LABEL}
        if any(self._reasons.get(uid) is Reason.MOVED for uid in placed):
            staying = {uid for uid, it in placed.items() if not it.footprint.shares}
        vacated = (uid for uid, its in self._roster.vacancies.items() if its is gang)
        uids = (uid for uid in (*placed, *vacated) if uid not in staying)
        return {uid: promise for uid in uids if (promise := self._ledger.get(uid))}

    def _whole_of(self, gang: Gang) -> Candidate | None:
        placed = self._members_of(gang).placed
        untouched = all(map(self._ledger.get, placed))
        if untouched and gang in self._whole:
            return self._whole[gang]
        singles = {uid: self.alone(uid) for uid in placed}
        parts = [singles[uid] for uid in self._rest_of(gang) if uid in singles]
        whole, some = None, [it for it in parts if it]
        if any(map(self._is_taken_back, placed)) and self._long_work.spares_gang(placed):
            self.protected |= dict.fromkeys((it.uid for it in some), Protection.WORK)
        elif some and len(some) == len(parts):
            order = (*max(it.order[:-1] for it in some), Grade.WHOLE_GANG)
            draws = _summed(it.draws for it in some)
            whole = replace(some[0], order=order, cost=sum(it.cost for it in some), draws=draws)
        else:
            self.protected |= dict.fromkeys((it.uid for it in some), Protection.GANG)
        if untouched:
            self._whole[gang] = whole
        return whole

    def _is_taken_back(self, uid: str) -> bool:
        return bool((reason := self._reasons.get(uid)) and reason.takes_back)

    def _here(self, candidate: Candidate, uids: Sequence[str], must_go: set[str]) -> Candidate:
        """With what those of its pods take that are on one node."""
        shares: dict[str, Share] = {}
        requests: dict[Hashable, int] = {"cpu": 0, "memory": 0}
        for uid in uids:
            promise = self._ledger.get(uid)
            assert promise
            for card, share in promise.footprint.shares:
                shares[card] = shares[card] + share if card in shares else share
            requests["cpu"] += promise.footprint.cpu_millis
            requests["memory"] += promise.footprint.ram_bytes
            for resource, amount in self._obstacles.requests_of(uid, promise).items():
                requests[in_total(resource)] = requests.get(in_total(resource), 0) + amount
        required = not must_go.isdisjoint(uids)
        return replace(candidate, shares=(*shares.items(),), requests=requests, required=required)


def price_of(candidate: Candidate) -> tuple[Order, int]:
    return candidate.order, candidate.cost


def in_total(resource: str) -> Hashable:
    """The key of a resource as kube-scheduler counts it, apart from the books' own figures."""
    return "total", resource


def _summed(draws: Iterable[Allowances]) -> Allowances:
    total: dict[Hashable, float] = {}
    for key, amount in (each for some in draws for each in some.items()):
        total[key] = total.get(key, 0) + amount
    return total
