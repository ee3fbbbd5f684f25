"""Who gets freed room, and who is woken for it.

Room is nominated to the most urgent waiting pod that fits, then the oldest. Between teams, the one
with the first place in line goes first. That pod alone is woken, since kube-scheduler watches
neither Devices nor our promises. It checks things that we do not, such as volumes and pod affinity,
so a nomination that is not taken up is dropped.
"""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain

from gpuslice.domain.placement import SearchBudget
from gpuslice.domain.refusal import Cause, Refusal
from gpuslice.scheduling.actions import Wake
from gpuslice.scheduling.placing.queue import WaitingQueue
from gpuslice.scheduling.pods import PendingPod
from gpuslice.scheduling.promise import Promise, State
from gpuslice.scheduling.state.books import Books
from gpuslice.scheduling.teams.order import (
    LAST,
    NO_TEAM,
    Contender,
    in_turn,
    number_of,
    waiting_order,
)
from gpuslice.scheduling.teams.team import Team

# kube-scheduler backs a pod off for up to 10 s.
NOMINATION_SECONDS = 15.0
# Each attempt gives a pod a new sample of nodes.
RESAMPLE_SECONDS = 5.0
# More than kube-scheduler is sure to take up in that time.
MAX_NOMINATIONS = 256
# After this many, no more nodes are searched for a pod until it has rested.
MAX_DECLINED = 8
REST_SECONDS = 120.0
# What a look costs at the queue, at all nodes and at a team's max, in steps of a search.
_QUEUE_STEPS = 8
NODES_PER_STEP = 50
_AT_MAX_STEPS = 2
# When a team falls below its max, this many like pods are searched for at a time.
_ALIKE_AT_ONCE = 16


class Waitlist:
    def __init__(self, books: Books) -> None:
        self._books = books
        self._ledger = books.ledger
        self._nodes = books.nodes
        self._teams = books.teams
        self._fitter = books.fitter
        self._pods = books.pods
        self._queue = WaitingQueue()
        self._wake_at: dict[PendingPod, float] = {}
        # What a spent budget left: the nodes to search for a pod, and the pods tried on a node.
        self._searches: dict[PendingPod, Sequence[str] | None] = {}
        self._passed: dict[str, set[str]] = {}
        # Teams whose pods may have waited for a max, beside room that was free. None is no team.
        self._relieved: set[Team | None] = set()

    def __contains__(self, pod: PendingPod) -> bool:
        return pod in self._queue

    def __iter__(self) -> Iterator[PendingPod]:
        return iter(self._queue)

    def add(self, pod: PendingPod) -> None:
        limited = self._teams.name_of(pod.spec) or self._fitter.without_team(pod)
        self._queue.add(
            pod, number_of(self._books, pod), limited and self._teams.payer_of(pod.spec)
        )

    def quotas_changed(self) -> None:
        for pod in list(self._queue):
            self._relieved.add(self._teams.of(pod.spec))
            self.add(pod)

    def remove(self, pod: PendingPod) -> None:
        self._queue.discard(pod)
        self._searches.pop(pod, None)
        self._wake_at.pop(pod, None)

    def refused(
        self, pod: PendingPod, unsearched: Sequence[str], now: float, budget: SearchBudget
    ) -> None:
        """Filter has passed no node, though one that it did not see may have room."""
        self.add(pod)
        pod.short_since = now if pod.short_since is None else pod.short_since
        nomination, sampled = self.nomination(pod), pod.offered is None
        if sampled and nomination and not pod.directed and (pod.kept or not nomination.victims):
            self.wake(pod, now)
        if sampled and now >= pod.declined_until:
            pod.declined.clear()
        if unsearched or (sampled and len(pod.declined) < MAX_DECLINED):
            self.search(pod, None if sampled else unsearched)
            if not budget.spent:
                self._search(pod, now, budget)

    def search(self, pod: PendingPod, nodes: Sequence[str] | None = None) -> None:
        """Look for room that was free before the pod waited: on `nodes`, or on any that suit."""
        self._searches[pod] = nodes

    def is_searching(self, pod: PendingPod) -> bool:
        return pod in self._searches

    def nomination(self, pod: PendingPod) -> Promise | None:
        """The room that it is to take now, or when its victims are gone."""
        promise = self._ledger.in_state(State.NOMINATED).get(pod.uid)
        return promise if promise and not promise.reserved else None

    def outranked_by(self, pod: PendingPod, kept: Mapping[str, Promise]) -> dict[str, Promise]:
        """Those of these nominations, by UID, whose room the pod may take."""
        contender, pods = Contender(self._books, [pod]), self._pods
        return {
            uid: it
            for uid, it in kept.items()
            if contender.outranks(it, older=pod.rank < pods[uid].rank)
        }

    def wake(self, pod: PendingPod, at: float) -> None:
        self._wake_at[pod] = min(at, self._wake_at.get(pod, at))

    def take_wakes(self, now: float) -> list[Wake]:
        wakes = []
        for pod in [pod for pod, at in self._wake_at.items() if at <= now]:
            del self._wake_at[pod]
            nomination, node = self.nomination(pod), "" if pod.directed else None
            if nomination and pod.offered is None:
                node = nomination.node
                self.wake(pod, now + RESAMPLE_SECONDS)
            elif nomination and nomination.preempted and pod.vouched.get(nomination.node):
                node = nomination.node  # Then kube-scheduler keeps the freed CPU and RAM.
            pod.directed = bool(node)
            wakes.append(Wake(pod.spec, node))
        return wakes

    def withdraw(self, pod: PendingPod, now: float, nodes: Sequence[str] | None = None) -> None:
        """Take a hold or nomination back, and search `nodes` for other room."""
        self._ledger.drop(pod.uid)
        # It may have victims to propose, or have been refused for the sake of this nomination.
        preempts = pod.spec.may_preempt and self._ledger.any_pod_below(pod.spec.priority)
        if pod.directed or pod.steered or (preempts and pod in self._queue):
            self.wake(pod, now)
        if pod in self._queue and len(pod.declined) < MAX_DECLINED:
            self.search(pod, nodes)

    def expire(self, pod: PendingPod, nomination: Promise, now: float) -> None:
        # A node whose CPU or RAM another pod has taken since may yet be cleared for this one.
        if not nomination.victims and self._ledger.has_host_for(nomination.footprint):
            # Replicas that keep apart would each hold up the node in turn.
            rules = pod.spec.pod_rules
            for each in (
                [it for it in self._queue if it.spec.pod_rules == rules] if rules else [pod]
            ):
                each.declined.add(nomination.node)
            # If it was not tried at all, the node may not be to blame.
            tried = pod.asked_at is not None and pod.asked_at >= now - NOMINATION_SECONDS
            pod.declined_until = now + REST_SECONDS * tried
        self.withdraw(pod, now, pod.offered)

    def victim_gone(self, victim: str, now: float) -> None:
        for uid, promise in list(self._ledger.in_state(State.NOMINATED).items()):
            if promise.victims == {victim}:
                least = promise.deadline if self._pods[uid].kept else now
                deadline = max(least, now + NOMINATION_SECONDS)
                self._ledger.amend(uid, victims=frozenset(), deadline=deadline, charged=True)
                self.wake(self._pods[uid], now)
            elif victim in promise.victims:
                self._ledger.amend(uid, victims=promise.victims - {victim})

    def offer_freed_room(self, now: float, budget: SearchBudget) -> None:
        roomier = self._ledger.roomier
        if not self._queue:
            roomier.clear()
            self._passed.clear()
        while (roomier or self._passed) and self._may_go_on(budget):
            node = next(iter(roomier or self._passed))
            self._offer(node, now, budget, from_the_top=node in roomier)
            roomier.pop(node, None)

    def run_searches(self, now: float, budget: SearchBudget) -> None:
        if relieved := self._relieved | self._teams.take_relieved():
            self._relieved, alike = set(), Counter[Hashable]()
            numbers = [it.number for team in relieved if team for it in team.subtree()]
            pods = self._queue.of_teams([*numbers, LAST] + [NO_TEAM] * (None in relieved))
            for pod in sorted(pods, key=lambda it: it.rank):
                kind = self._teams.payer_of(pod.spec), pod.demand, pod.spec.rules
                if alike[kind] < _ALIKE_AT_ONCE and not self._ledger.has_room(pod.uid):
                    alike[kind] += 1
                    pod.relieved = True
                    self.search(pod)
        while self._searches and self._may_go_on(budget):
            self._search(next(iter(self._searches)), now, budget)

    def _search(self, pod: PendingPod, now: float, budget: SearchBudget) -> None:
        nodes = self._searches.pop(pod)
        if pod not in self._queue or self._ledger.has_room(pod.uid):
            return
        if self._fitter.at_limit(pod):
            budget.steps -= _AT_MAX_STEPS
            return
        nodes = list(self._nodes.suitable(pod.spec.rules) if nodes is None else nodes)
        budget.steps -= _QUEUE_STEPS
        node, unsearched = self._best_node(pod, nodes, budget)
        budget.steps -= len(nodes) / NODES_PER_STEP
        if node:
            # Through the queue, as a more urgent pod may not have been searched for yet.
            self._offer(node, now, budget, from_the_top=True)
        if (node or unsearched) and not self._ledger.has_room(pod.uid):
            self._searches[pod] = [each for each in nodes if each != node] if node else unsearched

    def steer(
        self, pod: PendingPod, fitting: Sequence[str], now: float, budget: SearchBudget
    ) -> bool:
        """Nominate a node that the pod prefers to all that fit in kube-scheduler's sample."""
        preference = self._nodes.suitable(pod.spec.rules)
        offered = max(preference.get(node, (0, 0)) for node in fitting)
        better = [node for node, liking in preference.items() if liking > offered]
        node, _ = self._best_node(pod, better, budget)
        pod.steered = bool(node and self._nominate(pod, node, now, budget))
        return pod.steered

    def _may_go_on(self, budget: SearchBudget) -> bool:
        nominations = self._ledger.in_state(State.NOMINATED).values()
        few = len(nominations) < MAX_NOMINATIONS
        # Those that wait for other pods to go are not kube-scheduler's to take up yet.
        few = few or sum(not it.preempted for it in nominations) < MAX_NOMINATIONS
        return few and not budget.spent

    def _offer(self, node: str, now: float, budget: SearchBudget, *, from_the_top: bool) -> None:
        """Nominate the node's room to one pod, and come back for what that leaves."""
        budget.steps -= _QUEUE_STEPS
        passed = self._passed.pop(node, set())
        if from_the_top:
            passed.clear()
        promises = self._ledger.promises_on(node).items()
        reserved = {uid: it for uid, it in promises if it.reserved}
        with self._ledger.what_if():
            for uid in reserved:
                self._ledger.drop(uid)
            # A team's allowance is that of the moment at which its turn comes.
            line = list(self._may_fit(node)) if reserved else self._may_fit(node)
        # Those who may not take reserved room must fit beside it.
        beside = set(self._may_fit(node)) if reserved else None
        for pod in line:
            if pod.uid in passed or node in pod.declined:
                continue
            passed.add(pod.uid)
            if (promise := self._ledger.get(pod.uid)) and not promise.reserved:
                # It keeps the room that cost victims, until it has taken other room.
                if promise.victims and node != promise.node:
                    self.wake(pod, now)
                continue
            taken = self.outranked_by(pod, reserved)
            if pod.uid in reserved:
                taken[pod.uid] = reserved[pod.uid]
            may_fit = beside is None or taken or pod in beside
            if may_fit and (self._nominate(pod, node, now, budget, taken) or budget.spent):
                self._passed[node] = passed
                return

    def _may_fit(self, node: str) -> Iterable[PendingPod]:
        """The pods that the node may have room for now, in order."""
        slices = self._may_fit_cards(node)
        return (
            chain(self._may_fit_partitions(node), slices) if self._queue.for_partitions else slices
        )

    def _may_fit_partitions(self, node: str) -> Iterable[PendingPod]:
        free, fits = +self._books.partitions.free(node), dict[Hashable, bool]()
        pods = []
        for pod in self._queue.for_partitions if free else ():
            spec = pod.spec
            kind = self._teams.payer_of(spec), spec.marks.protected, pod.demand, spec.rules
            if kind not in fits:
                has_them = Counter(dict(pod.demand.partitions)) <= free
                suits = has_them and self._nodes.suits(node, spec.rules)
                fits[kind] = suits and not self._fitter.objection_on(pod, node)
            pods += [pod] * fits[kind]
        pods.sort(key=lambda it: it.rank)
        return waiting_order(self._books, pods, self._ledger.placer.node(node).gpus) if pods else ()

    def _may_fit_cards(self, node: str) -> Iterable[PendingPod]:
        state = self._ledger.placer.node(node)
        found = self._queue.may_fit(state, lambda it: self._nodes.suits(node, it.spec.rules))
        if found is None or not self._teams:
            return map(found.pod, range(len(found.places))) if found else ()
        sieve = partial(found.within, lambda pod: self._fitter.allowance(pod, state.gpus))
        return map(found.pod, in_turn(self._books, found.teams, state.gpus, sieve))

    def _nominate(
        self,
        pod: PendingPod,
        node: str,
        now: float,
        budget: SearchBudget,
        reserved: Mapping[str, Promise] = {},
    ) -> bool:
        """In place of its own reservation. Others' that it may take stay, to drain again."""
        ledger, details = self._ledger, {"deadline": now + NOMINATION_SECONDS}
        with ledger.what_if() as trial:
            for uid in {pod.uid, *reserved}:
                ledger.drop(uid)
            details["preempted"] = pod.uid in reserved
            is_open = (
                ledger.placer.node(node).hosts(pod.demand) and node not in ledger.closed_nodes()
            )
            if not is_open or isinstance(
                self._fitter.grant(pod, node, State.NOMINATED, budget, **details), Refusal
            ):
                return False
            for uid in (uid for uid in reserved if uid != pod.uid):
                ledger.put(uid, reserved[uid])
            trial.commit()
        self.wake(pod, now)
        if pod.relieved:  # There may be room for more of its kind.
            pod.relieved = False
            self._relieved.add(self._teams.of(pod.spec))
        return True

    def _best_node(
        self, pod: PendingPod, nodes: Iterable[str], budget: SearchBudget
    ) -> tuple[str | None, list[str]]:
        """The one that the pod would choose, and those that the budget did not reach."""
        placer, demand = self._ledger.placer, self._fitter.demand(pod)
        fitting, refused = self._fitter.filter(
            pod, [it for it in nodes if it not in pod.declined], budget
        )
        preference = self._nodes.suitable(pod.spec.rules) if fitting else {}
        fitting = [it for it in fitting if it in preference and placer.node(it).hosts(demand)]
        if not fitting:
            return None, refused.get(Refusal(Cause.NOT_SEARCHED), [])
        return placer.best(demand, self._nodes.most_preferred(pod.spec.rules, fitting)), []
