"""Whom a pod or a gang may evict, and what each eviction draws on."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from fractions import Fraction

from msgspec.structs import replace

from gpuslice.domain.demand import ContainerDemand, Role
from gpuslice.domain.inventory import NOTHING, Share
from gpuslice.domain.quantity import MI
from gpuslice.domain.request import GpuRequest
from gpuslice.domain.victims import Allowances, Candidate
from gpuslice.scheduling.pods import PendingPod
from gpuslice.scheduling.state.books import Books
from gpuslice.scheduling.state.promise import Promise, State
from gpuslice.scheduling.teams.usage import Team

# Below every priority, and so far that the age of a pod fits under it.
_BORROWER = -(1 << 33)
# Above the cost of any amount of memory.
_MORE_URGENT = 1 << 32
# The key of the allowance that each move draws on. No disruption budget has this name.
MOVES = "moves"


class Right(Enum):
    # To evict lower priorities, except those of another team.
    PRIORITY = auto()
    # That, and first to evict other teams' borrowers of any priority.
    RECLAIM = auto()
    # To wait for pods, and keep others from their place. A gang waits for none more urgent.
    RESERVE = auto()
    # To evict pods that consent, with room kept for their replacements.
    MOVE = auto()

    @property
    def preempts(self) -> bool:
        return self in (Right.PRIORITY, Right.RECLAIM)


@dataclass(frozen=True)
class Budgets:
    # The key of the disruption budget that each pod's eviction would draw on, by its UID.
    of: Mapping[str, str] = field(default_factory=dict)
    allowed: Mapping[str, int] = field(default_factory=dict)


class Victims:
    """Valid while the teams' sums are those of when it was made, less the leaving pods."""

    def __init__(
        self,
        books: Books,
        lead: PendingPod,
        right: Right,
        budgets: Budgets,
        may_be_moved: Callable[[str], bool],
    ) -> None:
        self._may_be_moved = may_be_moved
        self._nodes = books.nodes
        self._ledger = books.ledger
        self._teams = books.teams
        self._roster = books.roster
        self._lead = lead
        self._right = right
        self._budgets = budgets
        self._gang = books.roster.gang_of(lead.uid)
        # By gang: what evicting all of it comes to, or None if some member may not go.
        self._whole: dict[Hashable, Candidate | None] = {}

    @property
    def _evicts(self) -> bool:
        return self._right is not Right.RESERVE

    def allowances(self) -> dict[Hashable, int | Fraction]:
        """What each budget allows, and what each team has beyond its min."""
        surplus = {
            (team, unit): team.surplus(unit) for team in self._teams for unit in team.quota.min
        }
        return dict[Hashable, int | Fraction]([*self._budgets.allowed.items(), *surplus.items()])

    def order_of(self, uid: str, promise: Promise) -> int | None:
        """The lowest goes first. None for a pod that must stay."""
        spec = self._lead.spec
        if promise.state is not State.BOUND or (self._gang and uid in self._gang.members):
            return None
        if self._right is Right.RESERVE:
            return None if self._gang and promise.priority > spec.priority else 0
        if self._right is Right.MOVE:
            return 0 if self._may_be_moved(uid) else None
        if not self._teams.are_rivals(spec.namespace, promise.namespace):
            return promise.priority if promise.priority < spec.priority else None
        return _BORROWER - promise.serial if self._right is Right.RECLAIM else None

    def lowest_by_node(self) -> dict[str, int]:
        """For each node that has a possible victim, a bound on the order of any."""
        if not self._right.preempts:
            return self._by_free_room()
        bound, lowest = self._ledger.in_state(State.BOUND), dict[str, int]()
        priority, gpus = self._lead.spec.priority, self._ledger.placer.kinds()
        uids: list[str] = [uid for uid, it in bound.items() if it.priority < priority]
        if self._right is Right.RECLAIM:
            borrowers = (team for team in self._teams if any(map(team.borrows_on, gpus)))
            uids += (uid for team in borrowers for uid in team.charges if uid in bound)
        for uid in uids:
            if (order := self.order_of(uid, promise := bound[uid])) is not None:
                lowest[promise.node] = min(order, lowest.get(promise.node, order))
        return lowest

    def _by_free_room(self) -> dict[str, int]:
        """Where priority does not decide, the emptiest nodes are looked at first."""
        tenth = ContainerDemand("", Role.APP, GpuRequest(memory_ratio=10))
        probe = replace(self._lead.demand, containers=(tenth,), cpu_millis=0, ram_bytes=0)
        nodes = list(self._nodes.names)
        tenths = self._ledger.placer.copies(probe, nodes) if nodes else []
        return {node: -free for node, free in zip(nodes, tenths, strict=True)}

    def on(self, node: str, leaving: Iterable[str] = ()) -> list[Candidate]:
        """A gang is one candidate, with what all its members have on the node."""
        promises, groups = self._ledger.promises_on(node), dict[Hashable, list[str]]()
        going = promises.keys() & leaving
        for uid in promises.keys() - going:
            gang = self._evicts and self._roster.is_indivisible(uid)
            groups.setdefault(self._roster.gang_of(uid) if gang else uid, []).append(uid)
        candidates = [
            _here(Candidate(uid=uid, priority=0, leaving=True), [promises[uid]]) for uid in going
        ]
        for key, uids in groups.items():
            if whole := self.whole(min(uids), key):
                candidates.append(_here(whole, [promises[uid] for uid in uids]))
        return sorted(candidates, key=lambda it: it.uid)

    def pods_of(self, uid: str) -> Mapping[str, Promise]:
        """The pod and those that go with it."""
        gang, promise = self._roster.gang_of(uid), self._ledger.get(uid)
        if gang and self._evicts and self._roster.is_indivisible(uid):
            return self._roster.placed(gang)
        return {uid: promise} if promise else {}

    def whole(self, uid: str, key: Hashable) -> Candidate | None:
        if key not in self._whole:
            self._whole[key] = self._candidate(uid)
        return self._whole[key]

    def draws(self, pods: Mapping[str, Promise]) -> Allowances | None:
        """None if they are another team's, and borrow nothing."""
        draws: dict[Hashable, int | Fraction] = {}
        rivals = borrows = False
        for uid, promise in pods.items() if self._evicts else ():
            if budget := self._budgets.of.get(uid):
                draws[budget] = draws.get(budget, 0) + 1
            if self._right is Right.MOVE:  # A team loses nothing by it.
                draws[MOVES] = draws.get(MOVES, 0) + 1
                continue
            team = self._teams.of(promise.namespace)
            if team and self._teams.are_rivals(self._lead.spec.namespace, promise.namespace):
                rivals, borrows = True, borrows or bool(promise.footprint.shares)
                if (floors := self._floors(team, promise)) is None:
                    return None
                for key, amount in floors.items():
                    draws[key] = draws.get(key, 0) + amount
        return None if rivals and not borrows else draws

    def _floors(self, team: Team, promise: Promise) -> Allowances | None:
        gpus = [self._ledger.gpu(promise.node, card) for card, _ in promise.footprint.shares]
        if None in gpus:
            return None
        cost = self._teams.charge_of(team, promise.footprint)
        units = {unit for gpu in gpus if gpu and (unit := team.floor_on(gpu))}
        # A pod that takes nothing of the min that its team is over borrows nothing.
        return {(team, unit): cost[unit] for unit in units} if units <= cost.keys() else None

    def _candidate(self, uid: str) -> Candidate | None:
        pods = self.pods_of(uid)
        orders = [order for it in pods.items() if (order := self.order_of(*it)) is not None]
        draws = self.draws(pods) if pods and len(orders) == len(pods) else None
        if draws is None:
            return None
        cost = 0 if self._right.preempts else self._cost_of(pods[uid])
        return Candidate(uid=uid, priority=max(orders), pods=len(pods), cost=cost, draws=draws)

    def _cost_of(self, promise: Promise) -> int:
        """The less memory a pod has filled, the sooner it runs again."""
        size = sum(share.memory_bytes for _, share in promise.footprint.shares) // MI
        return size + _MORE_URGENT * (promise.priority > self._lead.spec.priority)


def _here(candidate: Candidate, promises: list[Promise]) -> Candidate:
    footprints, shares = [promise.footprint for promise in promises], dict[str, Share]()
    for card, share in (each for footprint in footprints for each in footprint.shares):
        shares[card] = shares.get(card, NOTHING) + share
    requests = {
        "cpu": sum(it.cpu_millis for it in footprints),
        "memory": sum(it.ram_bytes for it in footprints),
    }
    return replace(candidate, shares=tuple(shares.items()), requests=requests)
