"""Bind a pod that fits, while kube-scheduler works through a queue of pods that do not.

That queue goes by priority and age alone, and each pod that fails costs a write to the API server.
"""

from collections import deque
from math import inf

from gpuslice.domain.placement import SearchBudget
from gpuslice.domain.refusal import Refusal
from gpuslice.scheduling.actions import Overtake
from gpuslice.scheduling.placing.attempts import Attempts
from gpuslice.scheduling.placing.waitlist import NODES_PER_STEP, NOMINATION_SECONDS
from gpuslice.scheduling.pods import BY_RANK, PendingPod
from gpuslice.scheduling.promise import State
from gpuslice.scheduling.state.books import Books

# kube-scheduler is held up if it has refused so many pods that still wait, and has passed fewer
# than so many in this time. A pod is left to it for that long too.
MIN_REFUSED, FEW_PASSES, PATIENCE_SECONDS = 16, 10, 0.5
_LOOK_SECONDS = 0.25
_STEPS = 1_500
# Room is left for this many older pods that only kube-scheduler can place. Then none overtakes.
_MAX_LEFT_ROOM = 8


class Overtaking:
    def __init__(self, books: Books, attempts: Attempts) -> None:
        self._books = books
        self._ledger = books.ledger
        self._stock = books.stock_filters
        self._attempts = attempts
        self._passed_at = deque([-inf], FEW_PASSES)
        self._looks_at = 0.0

    def passed(self, now: float) -> None:
        """A filter call has found a node for its pod."""
        self._passed_at.append(now)

    def tick(self, now: float) -> list[Overtake]:
        is_slow = self._passed_at[0] < now - PATIENCE_SECONDS
        if not (self._stock.are_all and is_slow and now >= self._looks_at):
            return []
        self._looks_at, pods = now + _LOOK_SECONDS, self._books.pods.values()
        refused = [it for it in pods if it.tried and not self._ledger.has_room(it.uid)]
        if len(refused) < MIN_REFUSED:
            return []
        budget = SearchBudget(_STEPS)
        with self._ledger.what_if() as trial:
            actions = [*self._nominated(now), *self._untried(refused, now, budget)]
            trial.commit()
        for action in actions:
            self._stock.bound_unasked(action.node, now)
        return actions

    def _nominated(self, now: float) -> list[Overtake]:
        """Those that have been woken for room, and stand in that queue again."""
        actions = []
        for uid, it in list(self._ledger.in_state(State.NOMINATED).items()):
            pod, since = self._books.pods[uid], it.deadline - NOMINATION_SECONDS
            is_due = not (it.victims or it.reserved) and now >= since + PATIENCE_SECONDS
            if is_due and self._stock.speak_for(pod, now) and self._stock.pass_on(pod, it.node):
                actions += self._bind(pod, it.node)
        return actions

    def _untried(
        self, refused: list[PendingPod], now: float, budget: SearchBudget
    ) -> list[Overtake]:
        ledger, since = self._ledger, now - PATIENCE_SECONDS
        line = [it for it in self._books.pods.values() if not (it.tried or it.spec.membership)]
        if all(it.lacked_room for it in line):
            return []
        known, hopeless = {it.known_likeness() for it in refused}, set[int]()
        actions, left_room, lowest = list[Overtake](), list[str](), -inf
        for pod in sorted(line, key=BY_RANK):
            spec, likeness = pod.spec, pod.known_likeness()
            if budget.spent or spec.priority < lowest or len(left_room) > _MAX_LEFT_ROOM:
                break
            is_ours = pod.waits_since <= since and self._stock.speak_for(pod, now)
            if ledger.get(pod.uid) or (likeness in known and not is_ours):
                continue
            node = None
            if not (pod.lacked_room or likeness in hopeless or spec.request_error):
                budget.steps -= 1 + len(self._books.nodes) / NODES_PER_STEP / 4
                node = self._attempts.best_of_all(pod, budget, for_sure=is_ours)
            if node is None:
                hopeless.add(likeness)
                pod.lacked_room = True
                # It may yet evict for its room, and then needs what is free too.
                if spec.may_preempt and likeness not in known:
                    lowest = spec.priority if ledger.any_pod_below(spec.priority) else lowest
                continue
            budget.steps -= len(self._books.nodes) / NODES_PER_STEP
            if is_ours:
                actions += self._bind(pod, node)
            else:
                left_room.append(pod.uid)
                self._books.fitter.grant(pod, node, State.HELD, budget)
        for uid in left_room:
            ledger.drop(uid)
        return actions

    def _bind(self, pod: PendingPod, node: str) -> list[Overtake]:
        with self._ledger.what_if() as trial:
            self._ledger.drop(pod.uid)
            placement = self._books.fitter.grant(pod, node, State.BINDING)
            if isinstance(placement, Refusal):
                return []
            trial.commit()
        return [Overtake(pod.spec, node, placement)]
