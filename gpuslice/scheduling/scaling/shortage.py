"""The waiting pods that only new nodes can help.

What fits on an idle node is counted too. The autoscaler sees that for itself, and then keeps the
node for a gang that still waits for its other nodes.
"""

import dataclasses
from collections import Counter
from collections.abc import Container, Hashable, Mapping, Sequence

from msgspec.structs import replace

from gpuslice.domain.placement import SearchBudget
from gpuslice.domain.refusal import Refusal
from gpuslice.scheduling.gangs.gangs import Gangs
from gpuslice.scheduling.gangs.planner import Task
from gpuslice.scheduling.need import Domain, Need
from gpuslice.scheduling.pods import PendingPod
from gpuslice.scheduling.promise import State
from gpuslice.scheduling.scaling.allowances import Allowances
from gpuslice.scheduling.scaling.fleet import Fleet
from gpuslice.scheduling.scaling.stacking import stacked
from gpuslice.scheduling.state.books import Books
from gpuslice.scheduling.state.roster import Gang, Shortfall

# Preemption and a second sample of nodes come first.
WAIT_SECONDS = 5.0
# A pod that has got no node by then may fit no node type. It must not use up its team's max, or the
# limits below, for ever.
IN_VAIN_SECONDS = 900.0
# The rest are counted once these have nodes. A gang is never cut short.
MAX_PODS = 1_000
MAX_ALIKE = 500
MAX_GANGS = 32


class Shortage:
    def __init__(self, books: Books, gangs: Gangs) -> None:
        self._books = books
        self._gangs = gangs
        self._fleet = Fleet(books)

    def needs(self, waiting_since: Mapping[str, float], now: float) -> list[Need]:
        """`waiting_since` has the pods that kube-scheduler has found no node for, by UID."""
        books = self._books
        self._fleet.survey(now)
        waiting = {
            uid: it for uid in waiting_since if (it := books.pods.get(uid)) and self._could_run(it)
        }
        due = [it for uid, it in waiting.items() if waiting_since[uid] <= now - WAIT_SECONDS]
        due.sort(key=lambda it: (waiting_since[it.uid] <= now - IN_VAIN_SECONDS, it.rank))
        line = (books.roster.gang_of(it.uid) or it for it in due)
        count = _Count(books, self._gangs, self._fleet)
        with books.ledger.what_if():
            for each in dict.fromkeys(line):
                if len(count.needs) >= MAX_PODS:
                    break
                if isinstance(each, Gang):
                    count.add_gang(each, waiting)
                else:
                    count.add_pod(each)
        return stacked(count.needs)

    def _could_run(self, pod: PendingPod) -> bool:
        missed_the_webhook = self._fleet.has_agents and not pod.demand.reaches_agent
        # No node is bought for a pod that lives on what is spare, or for one that was idle.
        return bool(pod.demand.containers) and not (missed_the_webhook or pod.spec.marks.goes_last)


class _Count:
    """Inside a trial, in which it holds the room that pods will get without a new node."""

    def __init__(self, books: Books, gangs: Gangs, fleet: Fleet) -> None:
        self.needs: list[Need] = []
        self._books = books
        self._ledger = books.ledger
        self._gangs = gangs
        self._fleet = fleet
        self._allowances = Allowances(books.teams, fleet.kinds)
        # Where one has found no room, or no allowance, its like need not look.
        self._alike = Counter[Hashable]()
        self._no_room: set[Hashable] = set()
        self._gangs_counted = 0

    def add_pod(self, pod: PendingPod) -> None:
        spec = pod.spec
        kind = spec.namespace, spec.demand, spec.rules
        if self._alike[kind] >= MAX_ALIKE or self._has_room(pod):
            return
        self._ledger.drop(pod.uid)
        if self._alike[kind] or not self._hold_on_a_new_node(pod):
            needs = self._allowances.grant([spec], 1)
            self._alike[kind] += 1 if needs else MAX_ALIKE
            self.needs += needs

    def add_gang(self, gang: Gang, waiting: Container[str]) -> None:
        has_turn = gang in self._gangs.turns.active and not gang.failed_turns
        if has_turn or (gang.nominees and not gang.reserved) or self._gangs_counted >= MAX_GANGS:
            return
        short = self._books.roster.shortfall(gang)
        if not isinstance(short, Shortfall) or short.absent:
            return
        # Members that ask for no GPU are the autoscaler's to see to.
        pods = [it for it in short.waiting if it.uid in waiting]
        least = max(short.needs.total() - (len(short.waiting) - len(pods)), 1)
        self._gangs.kept.lift(gang)
        for pod in short.waiting:
            self._ledger.drop(pod.uid)
        allowed = self._allowances.would_grant([it.spec for it in pods])
        if len(pods := [it for it in pods if it.uid in allowed]) < least:
            return
        self._gangs_counted += 1
        task = self._task(short, pods)
        if self._fleet.new and self._gangs.planner.plan(task, SearchBudget()).complete:
            return
        with self._ledger.what_if() as trial:
            held = self._hold_on_busy_nodes(task)
            rest = [it.spec for it in pods if it not in held]
            idle = self._fleet.idle_kinds(pods[0].spec.rules)
            if needs := self._allowances.grant(rest, max(least - len(held), 1), idle):
                trial.commit()
        domain = self._domain(gang, task, [*held.values()])
        self.needs += [replace(it, domain=domain) for it in needs]

    def _has_room(self, pod: PendingPod) -> bool:
        """Nominations count for nothing once kube-scheduler has declined one."""
        promise = self._ledger.get(pod.uid)
        doubtful = promise and promise.state is State.NOMINATED and not promise.preempted
        return self._ledger.has_room(pod.uid) and not (doubtful and pod.declined)

    def _hold_on_a_new_node(self, pod: PendingPod) -> bool:
        fitter, placer = self._books.fitter, self._ledger.placer
        nodes = [it for it in self._fleet.new_for(pod.spec.rules) if it not in pod.declined]
        nodes = [it for it in nodes if placer.node(it).hosts(pod.demand)]
        fitting = fitter.filter(pod, nodes, SearchBudget())[0] if nodes else []
        best = placer.best(fitter.demand(pod), fitting) if fitting else None
        return bool(best and not isinstance(fitter.grant(pod, best, State.HELD), Refusal))

    def _hold_on_busy_nodes(self, task: Task) -> dict[PendingPod, str]:
        kinds = frozenset((it.spec.namespace, it.demand, it.spec.rules) for it in task.pods)
        if kinds in self._no_room:
            return {}
        on_busy = dataclasses.replace(task, barred=self._fleet.idle.union(task.barred))
        plan = self._gangs.planner.plan(on_busy, SearchBudget(), count=True)
        if not (plan.nodes or task.anchors or task.barred or task.topology_key):
            self._no_room.add(kinds)
        for pod, node in () if plan.complete else plan.nodes.items():
            self._books.fitter.grant(pod, node, State.HELD)
        return plan.nodes

    def _task(self, short: Shortfall, pods: Sequence[PendingPod]) -> Task:
        """To place all of them, on starting nodes too."""
        gang, suitable = short.gang, self._books.nodes.suitable
        nodes = {
            rules: suitable(rules) | dict.fromkeys(new)
            for rules in {it.spec.rules for it in pods}
            if (new := self._fleet.new_for(rules))
        }
        needs = Counter(gang.members[it.uid].name for it in pods)
        task = Task.of(short, gang.declined)
        return dataclasses.replace(task, pods=pods, needs=needs, suitable=nodes)

    def _domain(self, gang: Gang, task: Task, held: Sequence[str]) -> Domain | None:
        key, nodes = task.topology_key, [*(node for _, node in task.anchors), *held]
        values = (self._books.nodes.labels(node).get(key) for node in nodes)
        return Domain(key, next(filter(None, values), None), str(gang)) if key else None
