"""The choices in preemption. The extender reads what they need, and evicts.

This is one pod evicting single pods on one node. Gangs and teams need a clearance instead.
"""

from collections.abc import Container, Iterator, Mapping, Sequence

from gpuslice.domain.allocation import peak_shares
from gpuslice.domain.footprint import footprint_of
from gpuslice.domain.placement import SearchBudget
from gpuslice.domain.victims import Allowances, Candidate, Eviction, Harm, choose_victims
from gpuslice.scheduling.actions import Preempt
from gpuslice.scheduling.placing.waitlist import NOMINATION_SECONDS, Waitlist
from gpuslice.scheduling.pods import PendingPod
from gpuslice.scheduling.state.books import Books
from gpuslice.scheduling.state.promise import Promise, State

# kube-scheduler's own proposals, if any, arrive within this time and may be gentler than ours.
PROPOSAL_SECONDS = 0.5
# How long a victim may take to start terminating.
EVICTION_SECONDS = 30.0
# Nothing tells kube-scheduler when a budget recovers, or when another nominee has been bound.
RETRY_SECONDS = 15.0
MAX_DUE = 256
# kube-scheduler too stops at 100 nodes that would do.
MAX_NODES = 100
FIRST_PASS_STEPS = 20_000


class Preemption:
    def __init__(self, books: Books, waitlist: Waitlist) -> None:
        self._ledger = books.ledger
        self._teams = books.teams
        self._roster = books.roster
        self._waitlist = waitlist
        self._pods = books.pods
        self._due: dict[str, tuple[Sequence[str], float]] = {}

    def is_allowed(self, uid: str, proposed: Container[str] = ()) -> bool:
        """Not for a pod that has room, or is about to.

        Unless that room cost victims, and kube-scheduler has `proposed` some on its node again.
        Something else there may have been taken since, such as CPU, and they would go in vain.
        """
        spec = self._pods[uid].spec if uid in self._pods else None
        if not (spec and spec.may_preempt) or spec.membership or self._teams.has(spec.namespace):
            return False
        promise = self._ledger.get(uid)
        return not promise or promise.reserved or (promise.preempted and promise.node in proposed)

    def consider(self, pod: PendingPod, crowded: Sequence[str], now: float) -> None:
        """Filter has refused every node. Only other pods keep it off the `crowded` ones."""
        possible = self.is_allowed(pod.uid) and self._ledger.any_gpu_pod_below(pod.spec.priority)
        if possible and crowded and len(self._due) < MAX_DUE:
            self._due[pod.uid] = crowded, now + PROPOSAL_SECONDS

    def take_crowded(self, uid: str) -> Sequence[str]:
        return self._due.pop(uid, ((), 0.0))[0]

    def take_due(self, now: float) -> list[Preempt]:
        self._due = {uid: due for uid, due in self._due.items() if self.is_allowed(uid)}
        pods = [self._pods[uid] for uid, (_, at) in self._due.items() if at <= now]
        return [
            Preempt(pod.spec, self.take_crowded(pod.uid))
            for pod in sorted(pods, key=lambda pod: pod.rank)
            if not self._waitlist.is_searching(pod)
        ]

    def least_harm(
        self, pod: PendingPod, nodes: Sequence[str]
    ) -> Iterator[tuple[str, Harm | None]]:
        """A lower bound for each node, by the ledger alone, until enough would do or time is up."""

        def lowest_priority(node: str) -> int:
            promises = self._ledger.promises_on(node).values()
            return min((it.priority for it in promises if it.footprint.shares), default=1 << 32)

        budget, found = SearchBudget(FIRST_PASS_STEPS), 0
        for node in sorted(nodes, key=lowest_priority):
            leaving = self.leaving(node)
            candidates = [
                Candidate(uid=uid, priority=it.priority, shares=shares, leaving=uid in leaving)
                for uid, it in self._ledger.promises_on(node).items()
                if (shares := it.footprint.shares)
                and it.state is State.BOUND
                and it.priority < pod.spec.priority
                and not self._roster.is_indivisible(uid)
            ]
            eviction = self.choose(pod, node, candidates, budget=budget)
            yield node, eviction.harm if eviction else None
            found += bool(eviction)
            if found == MAX_NODES or budget.spent:
                return

    def leaving(self, node: str) -> set[str]:
        return self._ledger.promises_on(node).keys() & self._ledger.leaving()

    def ahead_of(self, pod: PendingPod, node: str) -> dict[str, Promise]:
        """The promises on the node that the pod cannot displace without an eviction."""
        lifted = {pod.uid, *self._outranked(pod, node)}
        return {uid: it for uid, it in self._ledger.promises_on(node).items() if uid not in lifted}

    def unsettled(self, pod: PendingPod) -> dict[str, str]:
        """The nodes of the nominees that could rule the pod out even from afar, once bound."""
        claims = set(pod.spec.volume_claims)
        return {
            uid: promise.node
            for uid, promise in self._ledger.in_state(State.NOMINATED).items()
            if uid != pod.uid and promise.priority >= pod.spec.priority
            if pod.spec.pod_rules
            or self._pods[uid].spec.pod_rules
            or claims.intersection(self._pods[uid].spec.volume_claims)
        }

    def choose(
        self,
        pod: PendingPod,
        node: str,
        candidates: Sequence[Candidate],
        shortfall: Mapping[str, int] | None = None,
        allowances: Allowances | None = None,
        budget: SearchBudget | None = None,
    ) -> Eviction | None:
        with self._ledger.what_if():
            for uid in self._outranked(pod, node):
                self._ledger.drop(uid)
            if pod.uid in self._ledger.in_state(State.NOMINATED):
                self._ledger.drop(pod.uid)
            placer = self._ledger.placer
            state, card_cost = placer.node(node), placer.card_cost(pod.demand)
        return choose_victims(
            state, pod.demand, card_cost, candidates, shortfall, allowances, budget
        )

    def nominate(self, pod: PendingPod, node: str, eviction: Eviction, now: float) -> bool:
        """Keep the room of the victims and of those leaving. False if there is no need."""
        present = self._ledger.promises_on(node).keys()
        victims = frozenset(
            it.uid for it in (*eviction.victims, *eviction.leaving) if it.uid in present
        )
        if not (victims and self.is_allowed(pod.uid, [node])):
            return False
        for uid in self._outranked(pod, node):
            self._waitlist.withdraw(self._pods[uid], now)
        nomination = Promise(
            state=State.NOMINATED,
            footprint=footprint_of(node, pod.demand, peak_shares(eviction.placement)),
            priority=pod.spec.priority,
            deadline=now + EVICTION_SECONDS,
            victims=victims,
            preempted=True,
        )
        self._ledger.put(pod.uid, nomination)
        return True

    def failed(self, uid: str) -> None:
        """An eviction was refused. kube-scheduler's next attempt brings a new plan."""
        if uid in self._ledger.in_state(State.NOMINATED):
            self._ledger.drop(uid)

    def retry_later(self, uid: str, now: float) -> None:
        """From 1.32, kube-scheduler heeds this only if the pod got as far as our filter."""
        if self.is_allowed(uid):
            self._waitlist.wake(self._pods[uid], now + RETRY_SECONDS)

    def clear_stale_nomination(self, pod: PendingPod, now: float) -> None:
        """kube-scheduler keeps a pod's nominatedNodeName, and that room, if we offer no other."""
        promise, named = self._ledger.get(pod.uid), pod.spec.nominated_node
        nominated = promise and promise.state is State.NOMINATED
        elsewhere = not promise or promise.reserved or (nominated and promise.node != named)
        if named and elsewhere and pod.uid in self._pods:
            pod.directed = True
            self._waitlist.wake(pod, now)

    def found_nobody(self, pod: PendingPod, samples: int, now: float) -> None:
        """Ask for another sample of nodes, up to as many as cover the cluster."""
        if pod.offered is None and self.is_allowed(pod.uid):
            pod.samples_without_victims += 1
            if pod.samples_without_victims < samples:
                self._waitlist.wake(pod, now)

    def victim_gone(self, victim: str, now: float) -> None:
        for uid, promise in list(self._ledger.in_state(State.NOMINATED).items()):
            if promise.victims == {victim}:
                least = promise.deadline if self._pods[uid].kept else now
                deadline = max(least, now + NOMINATION_SECONDS)
                self._ledger.amend(uid, victims=frozenset(), deadline=deadline, charged=True)
                self._waitlist.wake(self._pods[uid], now)
            elif victim in promise.victims:
                self._ledger.amend(uid, victims=promise.victims - {victim})

    def victims_are_terminating(self, nomination: Promise) -> bool:
        return bool(nomination.victims) and nomination.victims <= self._ledger.terminating

    def _outranked(self, pod: PendingPod, node: str) -> list[str]:
        return [
            uid
            for uid, promise in self._ledger.promises_on(node).items()
            if promise.state is State.NOMINATED and promise.priority < pod.spec.priority
        ]
