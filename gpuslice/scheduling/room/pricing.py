"""The victims that one member would need on one node, and the cheapest node for each in turn."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from heapq import heapify, heappop, heappush

from gpuslice.domain.placement import SearchBudget
from gpuslice.domain.victims import (
    Allowances,
    Candidate,
    Eviction,
    Harm,
    choose_victims,
    least_harm,
    permitted,
)
from gpuslice.scheduling.gangs.planner import Shape
from gpuslice.scheduling.pods import PendingPod
from gpuslice.scheduling.preemption import FIRST_PASS_STEPS, MAX_NODES
from gpuslice.scheduling.room.victims import Right, Victims
from gpuslice.scheduling.state.books import Books
from gpuslice.scheduling.state.promise import Promise, State

_STEPS_PER_MEMBER = 1_500
_STEPS_PER_NODE = 10
# Moves and reservations look at the emptiest nodes first, and so need to compare fewer.
_EMPTIEST_NODES = 32
_AFTER_ANY_PRIORITY = 1 << 40


class Prices:
    def __init__(self, books: Books, right: Right) -> None:
        self._books = books
        self._right = right
        # By the first member of a shape, and node.
        self.known: dict[PendingPod, dict[str, Eviction | None]] = {}

    def first_pass(
        self, shapes: Sequence[Shape], nodes: Sequence[str], victims: Victims
    ) -> Iterator[None]:
        """Price nodes in their order, until enough would do. It pauses after each."""
        ledger, members = self._books.ledger, {pod.uid for shape in shapes for pod in shape}
        allowances, leaving = victims.allowances(), ledger.leaving()
        enough = MAX_NODES if self._right.preempts else _EMPTIEST_NODES
        # A move or a gang may need the next best too.
        only_the_best = self._right is Right.RESERVE and len(members) == 1
        for shape in shapes:
            pod, found = shape[0], 0
            budget = SearchBudget(FIRST_PASS_STEPS / len(shapes) + _STEPS_PER_MEMBER * len(shape))
            known, best = self.known.setdefault(pod, {}), None
            for node in filter(self._books.nodes.suitable(pod.spec.rules).__contains__, nodes):
                candidates = victims.on(node, leaving)
                budget.steps -= _STEPS_PER_NODE
                state = ledger.placer.node(node)
                if best and (least_harm(state, pod.demand, candidates), node) > best:
                    found += 1
                else:
                    with ledger.what_if():
                        for uid in members & ledger.promises_on(node).keys():
                            ledger.drop_reservation(uid)  # Its own is not in its way.
                        known[node] = it = self.choose(pod, node, candidates, allowances, budget)
                    found += bool(it)
                    if it and it.victims and only_the_best:
                        best = min(best or (it.harm, node), (it.harm, node))
                yield
                if budget.spent or found >= enough + len(shape):
                    break

    def choose(
        self,
        pod: PendingPod,
        node: str,
        candidates: Sequence[Candidate],
        allowances: Allowances,
        budget: SearchBudget,
    ) -> Eviction | None:
        fitter, placer = self._books.fitter, self._books.ledger.placer
        demand = (self._right is Right.RECLAIM and fitter.guaranteed(pod)) or fitter.demand(pod)
        state, cost = placer.node(node), placer.card_cost(demand)
        shortfall = state.host_shortfall(demand)
        return choose_victims(state, demand, cost, candidates, shortfall, allowances, budget)


class Evictions:
    """Those of one trial. Each takes its pods off the ledger."""

    def __init__(
        self,
        books: Books,
        prices: Prices,
        victims: Victims,
        lowest: Mapping[str, int],
        budget: SearchBudget,
    ) -> None:
        """`lowest` is from `Victims.lowest_by_node`."""
        self.taken: list[tuple[Candidate, Mapping[str, Promise]]] = []
        self._books = books
        self._prices = prices
        self._victims = victims
        self._lowest = lowest
        self._budget = budget
        self._allowances = victims.allowances()
        # For each shape, its nodes by a lower bound on the harm there.
        self._queues: dict[PendingPod, list[tuple[Harm, str]]] = {}

    def make_room(self, pod: PendingPod, allowed: Callable[[str], bool]) -> Collection[str]:
        if self._books.fitter.at_max(pod):
            return self._books.nodes.names if self._evict_a_teammate(pod) else ()
        queue = self._queue_of(pod)
        while queue and not self._budget.spent:
            bound, node = heappop(queue)
            eviction = self._price(pod, node) if allowed(node) else None
            if eviction is None or not eviction.victims:
                continue
            is_cheapest = not queue or eviction.harm <= max(bound, queue[0][0])
            if is_cheapest and not self._provide_for(pod, node, eviction):
                continue
            heappush(queue, (eviction.harm, node))
            if is_cheapest:
                return {node for victim in eviction.victims for node in self._evict(victim)}
        return ()

    def _provide_for(self, pod: PendingPod, node: str, eviction: Eviction) -> bool:
        """Whether the victims have what they are owed. Those of a preemption are owed nothing."""
        return True

    def _price(self, pod: PendingPod, node: str) -> Eviction | None:
        """The first pass's answer serves while nothing on the node has changed."""
        known = self._prices.known.get(pod, {}).pop(node, None)
        promises, candidates = self._books.ledger.promises_on(node), self._victims.on(node)
        if known and not known.leaving and all(it.state is State.BOUND for it in promises.values()):
            chosen = [it for it in candidates if it in known.victims]
            if len(chosen) == len(known.victims) and permitted(chosen, self._allowances):
                return known
        return self._prices.choose(pod, node, candidates, self._allowances, self._budget)

    def _queue_of(self, pod: PendingPod) -> list[tuple[Harm, str]]:
        if pod not in self._queues:
            known, queue = self._prices.known.get(pod, {}), list[tuple[Harm, str]]()
            for node, order in self._lowest.items():
                # The nodes that were not priced come next, and last those with nothing to offer.
                last = _AFTER_ANY_PRIORITY, node in known, order
                queue.append((it.harm if (it := known.get(node)) else last, node))
            heapify(queue)
            self._queues[pod] = queue
        return self._queues[pod]

    def _evict_a_teammate(self, pod: PendingPod) -> bool:
        """The least urgent, and then the newest, wherever it runs."""
        team, bound = (
            self._books.teams.of(pod.spec.namespace),
            self._books.ledger.in_state(State.BOUND),
        )
        uids = bound.keys() & team.charges if team else ()
        for uid in sorted(uids, key=lambda it: (bound[it].priority, -bound[it].serial)):
            if self._budget.spent or self._victims.order_of(uid, bound[uid]) is None:
                break
            self._budget.steps -= 1
            victim = self._victims.whole(uid, uid)
            if victim and permitted([victim], self._allowances):
                return bool(self._evict(victim))
        return False

    def _evict(self, victim: Candidate) -> set[str]:
        pods = self._victims.pods_of(victim.uid)
        self.taken.append((victim, pods))
        for key, amount in victim.draws.items():
            self._allowances[key] -= amount
        for uid in pods:
            self._books.ledger.drop(uid)
        return {promise.node for promise in pods.values()}
