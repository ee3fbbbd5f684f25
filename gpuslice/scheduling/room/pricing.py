"""The victims that one member would need on one node, and the cheapest node for each in turn."""

from collections import ChainMap, deque
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence, Set
from heapq import heapify, heappop, heappush
from typing import NamedTuple

from gpuslice.domain.demand import Demand
from gpuslice.domain.placement import SearchBudget
from gpuslice.domain.steps import Steps
from gpuslice.domain.victims import (
    Allowances,
    Candidate,
    Eviction,
    Harm,
    choose_victims,
    least_harm,
    permitted,
)
from gpuslice.scheduling.gangs.seating import Shape
from gpuslice.scheduling.plan import Remedy
from gpuslice.scheduling.pods import PendingPod
from gpuslice.scheduling.promise import Promise
from gpuslice.scheduling.room.obstacles import Obstacles
from gpuslice.scheduling.room.victims import Victims, in_total, price_of
from gpuslice.scheduling.state.books import Books
from gpuslice.scheduling.teams.team import Team

FIRST_PASS_STEPS = 20_000
# kube-scheduler too stops at 100 nodes that would do.
_NODES_COMPARED = 100
# Moves and reservations look at the emptiest nodes first, and so need to compare fewer.
_EMPTIEST_NODES = 32
_STEPS_PER_MEMBER = 1_500
_STEPS_PER_NODE = 10
_AFTER_ANY_ORDER = 1 << 40


class _Price(NamedTuple):
    eviction: Eviction | None
    # The pods that were on the node.
    beside: frozenset[str]
    demand: Demand
    steps: float


class Prices:
    def __init__(
        self, books: Books, remedy: Remedy, victims: Victims, obstacles: Obstacles
    ) -> None:
        self._books = books
        self._remedy = remedy
        self._victims = victims
        self._obstacles = obstacles
        # For a single pod: the least harm on each node that was not worth pricing.
        self.bounds: dict[str, Harm] = {}
        # By the first member of a shape, and node.
        self._known: dict[PendingPod, dict[str, _Price]] = {}

    def known(self, pod: PendingPod) -> dict[str, Eviction | None]:
        return {node: price.eviction for node, price in self._known.get(pod, {}).items()}

    def first_pass(self, shapes: Sequence[Shape], nodes: Sequence[str]) -> Steps[None]:
        """Price nodes in their order, until enough would do."""
        ledger, allowances = self._books.ledger, self._victims.allowances
        enough = _NODES_COMPARED if self._remedy.preempts else _EMPTIEST_NODES
        # A move or a gang is likely to need the next best too.
        only_the_best = self._remedy is not Remedy.MOVE and sum(map(len, shapes)) == 1
        for shape in shapes:
            pod, demand, found = shape[0], self._books.fitter.demand(shape[0]), 0
            best: tuple[Harm, str] | None = None
            budget = SearchBudget(FIRST_PASS_STEPS / len(shapes) + _STEPS_PER_MEMBER * len(shape))
            for node in filter(self._books.nodes.suitable(pod.spec.rules).__contains__, nodes):
                yield
                budget.steps -= _STEPS_PER_NODE
                state = ledger.placer.node(node)
                sets = yield from self._victims.on(node, allowances)
                least = best and min((least_harm(state, pod.demand, it) for it in sets), default=())
                if best and least and (least, node) > best:
                    self.bounds[node] = least
                    found += 1
                else:
                    steps, beside = budget.steps, frozenset(ledger.promises_on(node))
                    it = yield from self._choose(pod, demand, node, sets, allowances, budget)
                    price = _Price(it, beside, demand, steps - budget.steps)
                    self._known.setdefault(pod, {})[node] = price
                    found += bool(it)
                    if it and it.victims and only_the_best:
                        best = min(best or (it.harm, node), (it.harm, node))
                if budget.spent or found >= enough + len(shape):
                    break

    def price(
        self,
        pod: PendingPod,
        demand: Demand,
        node: str,
        allowances: Allowances,
        budget: SearchBudget,
    ) -> Steps[Eviction | None]:
        """The first pass's answer serves while nothing on the node has changed."""
        known = self._known.get(pod, {}).get(node)
        if known and known.beside == self._books.ledger.promises_on(node).keys():
            if known.eviction and permitted(known.eviction.victims, allowances):
                return known.eviction
            if known.eviction is None and known.demand == demand:  # Allowances only shrink.
                budget.steps -= known.steps
                return None
        sets = yield from self._victims.on(node, allowances)
        return (yield from self._choose(pod, demand, node, sets, allowances, budget))

    def _choose(
        self,
        pod: PendingPod,
        demand: Demand,
        node: str,
        sets: Sequence[Sequence[Candidate]],
        allowances: Allowances,
        budget: SearchBudget,
    ) -> Steps[Eviction | None]:
        placer = self._books.ledger.placer
        state, cost, found = placer.node(node), placer.card_cost(demand), []
        shortfall = dict[Hashable, int](state.host_shortfall(demand).items())
        shortfall |= {in_total(it): n for it, n in self._obstacles.lacking(node, [pod]).items()}
        for some in sets:
            choice = choose_victims(state, demand, cost, some, shortfall, allowances, budget)
            if eviction := (yield from choice):
                found.append(eviction)
        return min(found, key=lambda it: it.harm, default=None)


class Evictions:
    """Those of one trial. Each takes its pods off the ledger."""

    def __init__(
        self,
        books: Books,
        prices: Prices,
        victims: Victims,
        nodes: Sequence[str],
        teammates: Sequence[str],
        budget: SearchBudget,
    ) -> None:
        """`nodes` and `teammates` come cheapest first."""
        self.taken: list[tuple[Candidate, Mapping[str, Promise]]] = []
        self._books = books
        self._prices = prices
        self._victims = victims
        self._nodes = nodes
        self._teammates = deque(teammates)
        self._budget = budget
        self._allowances = ChainMap[Hashable, float]({}, victims.allowances)
        # For each shape, its nodes by a lower bound on the harm there.
        self._queues: dict[PendingPod, list[tuple[Harm, str]]] = {}

    def make_room(self, pod: PendingPod, allowed: Callable[[str], bool]) -> Steps[Collection[str]]:
        if limits := self._books.fitter.stopped_by(pod):
            while limits and (yield from self._evict_a_teammate({it.team for it in limits})):
                limits = self._books.fitter.stopped_by(pod)
            return () if limits else self._books.nodes.names
        queue, demand = self._queue_of(pod), self._books.fitter.demand(pod)
        while queue and not self._budget.spent:
            bound, node = heappop(queue)
            if not allowed(node):
                continue
            yield
            eviction = yield from self._prices.price(
                pod, demand, node, self._allowances, self._budget
            )
            if eviction is None or not eviction.victims:
                continue
            is_cheapest = not queue or eviction.harm <= max(bound, queue[0][0])
            if is_cheapest and not (yield from self._provide_for(pod, node, eviction)):
                continue
            heappush(queue, (eviction.harm, node))
            if is_cheapest:
                return {node for victim in eviction.victims for node in self._evict(victim)}
        return ()

    def _provide_for(self, pod: PendingPod, node: str, eviction: Eviction) -> Steps[bool]:
        """Whether the victims have what they are owed. Those of a preemption are owed nothing."""
        yield from ()
        return True

    def _queue_of(self, pod: PendingPod) -> list[tuple[Harm, str]]:
        if pod not in self._queues:
            known, queue = self._prices.known(pod), list[tuple[Harm, str]]()
            for place, node in enumerate(self._nodes):
                # The nodes that were not priced come next, and last those with nothing to offer.
                last = (((_AFTER_ANY_ORDER, node in known), place),)
                bound = self._prices.bounds.get(node, last)
                queue.append((it.harm if (it := known.get(node)) else bound, node))
            heapify(queue)
            self._queues[pod] = queue
        return self._queues[pod]

    def _evict_a_teammate(self, accounts: Set[Team]) -> Steps[bool]:
        """Wherever it runs, for the room that it takes under the limit of one of these."""
        best, allowances, books = None, self._allowances, self._books
        while self._teammates and not books.ledger.get(self._teammates[0]):
            self._teammates.popleft()
        for uid in self._teammates:
            yield
            promise = books.ledger.get(uid)
            if promise is None or accounts.isdisjoint(books.teams.accounts_of(promise)):
                continue
            self._budget.steps -= 1
            alone = self._victims.alone(uid)
            # With its gang a pod costs more than alone, so the rest are dearer still.
            if self._budget.spent or (best and alone and price_of(best) <= price_of(alone)):
                break
            if (victim := self._victims.anywhere(uid, allowances)) and permitted(
                [victim], allowances
            ):
                best = min(best or victim, victim, key=price_of)
        return bool(best and self._evict(best))

    def _evict(self, victim: Candidate) -> set[str]:
        pods = self._victims.pods_of(victim)
        self.taken.append((victim, pods))
        for key, amount in victim.draws.items():
            self._allowances[key] = self._allowances.get(key, 0) - amount
        for uid in pods:
            self._books.ledger.drop(uid)
        return {promise.node for promise in pods.values()}
