"""The waiting pods that only new nodes can help.

What fits on an idle node is counted too. The autoscaler sees that for itself, and then keeps the
node for a gang that still waits for its other nodes.
"""

import dataclasses
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence

from msgspec.structs import replace

from gpuslice.domain.inventory import Gpu
from gpuslice.domain.names import STARTUP_TAINT
from gpuslice.domain.node_rules import NodeRules, Toleration
from gpuslice.domain.placement import SearchBudget
from gpuslice.domain.refusal import Refusal
from gpuslice.scheduling.books import Books
from gpuslice.scheduling.gangs.gangs import Gangs
from gpuslice.scheduling.gangs.planner import Task
from gpuslice.scheduling.gangs.roster import Gang, Shortfall
from gpuslice.scheduling.pods import PendingPod
from gpuslice.scheduling.promise import State
from gpuslice.scheduling.scaling.allowances import Allowances
from gpuslice.scheduling.scaling.stacking import Domain, Need, stacked

# Preemption and a second sample of nodes come first.
WAIT_SECONDS = 5.0
# Until kube-scheduler has tried the waiting pods on a node that has just come on sale.
NEW_SECONDS = 30.0
# The rest are counted once these have nodes. A gang is never cut short.
MAX_PODS = 1_000
MAX_ALIKE = 500
MAX_GANGS = 32
_MAX_KINDS = 64


class Shortage:
    def __init__(self, books: Books, gangs: Gangs) -> None:
        self._books = books
        self._ledger = books.ledger
        self._gangs = gangs
        # These two outlast the last node of a pool.
        self._kinds: set[Gpu] = set()
        self._has_agents = False
        # Of each node that has cards.
        self._new_until: dict[str, float] = {}
        self._new: list[str] = []

    def needs(self, waiting_since: Mapping[str, float], now: float) -> list[Need]:
        """`waiting_since` has the pods that kube-scheduler has found no node for, by UID."""
        self._survey(now)
        pods = self._books.pods
        due = [
            pods[uid]
            for uid, at in waiting_since.items()
            if uid in pods and at <= now - WAIT_SECONDS
        ]
        groups: dict[Gang | PendingPod, list[PendingPod]] = {}
        for pod in sorted(filter(self._could_run, due), key=lambda it: it.rank):
            groups.setdefault(self._books.roster.gang_of(pod.uid) or pod, []).append(pod)
        allowances, needs = Allowances(self._books.teams, self._kinds), list[Need]()
        with self._ledger.what_if():
            lacking = list(self._lacking(groups, waiting_since))
            for some, least, domain in lacking:
                idle = self._idle_kinds(some[0].spec.rules) if some[0].spec.membership else ()
                if len(needs) < MAX_PODS:
                    granted = allowances.grant([it.spec for it in some], least, idle)
                    needs += [replace(it, domain=domain) for it in granted]
        return stacked(needs)

    def _survey(self, now: float) -> None:
        placer, nodes, new_until = self._ledger.placer, self._books.nodes, {}
        for gpu in placer.kinds() if len(self._kinds) < _MAX_KINDS else ():
            self._kinds.add(_kind_of(gpu))
        for name in nodes.names:
            if inventory := placer.node(name).inventory:
                self._has_agents |= inventory.served_by_agent
                starting = any(it.key == STARTUP_TAINT for it in nodes.traits(name).taints)
                known = None if starting else self._new_until.get(name)
                new_until[name] = now + NEW_SECONDS if known is None else known
        self._new_until = new_until
        self._new = [name for name, until in new_until.items() if now < until]

    def _could_run(self, pod: PendingPod) -> bool:
        missed_the_webhook = self._has_agents and not pod.demand.reaches_agent
        return bool(pod.demand.containers) and not missed_the_webhook

    def _lacking(
        self, groups: Mapping[Gang | PendingPod, list[PendingPod]], waiting: Mapping[str, float]
    ) -> Iterator[tuple[list[PendingPod], int, Domain | None]]:
        """Pods, and how many of them it takes. The room that the others will get is held."""
        alike, gangs = Counter[Hashable](), 0
        for group, pods in groups.items():
            if isinstance(group, Gang):
                if gangs < MAX_GANGS and (lacking := self._of_gang(group, waiting)):
                    gangs += 1
                    yield lacking
                continue
            spec = group.spec
            kind = spec.namespace, spec.demand, spec.rules
            if alike[kind] >= MAX_ALIKE or self._has_room(group):
                continue
            self._ledger.drop(group.uid)
            # Where one has found no room on the new nodes, its like need not look.
            if alike[kind] or not self._hold_on_a_new_node(group):
                alike[kind] += 1
                yield pods, 1, None

    def _has_room(self, pod: PendingPod) -> bool:
        """Nominations count for nothing once kube-scheduler has declined one."""
        promise = self._ledger.get(pod.uid)
        doubtful = promise and promise.state is State.NOMINATED and not promise.preempted
        return self._ledger.has_room(pod.uid) and not (doubtful and pod.declined)

    def _hold_on_a_new_node(self, pod: PendingPod) -> bool:
        fitter, placer = self._books.fitter, self._ledger.placer
        nodes = [it for it in self._new_for(pod.spec.rules) if it not in pod.declined]
        nodes = [it for it in nodes if placer.node(it).hosts(pod.demand)]
        fitting = fitter.filter(pod, nodes, SearchBudget())[0] if nodes else []
        best = placer.best(fitter.demand(pod), fitting) if fitting else None
        return bool(best and not isinstance(fitter.grant(pod, best, State.HELD), Refusal))

    def _new_for(self, rules: NodeRules) -> list[str]:
        started = replace(rules, tolerations=(*rules.tolerations, _STARTING))
        return [name for name in self._new if self._books.nodes.suits(name, started)]

    def _of_gang(
        self, gang: Gang, waiting: Mapping[str, float]
    ) -> tuple[list[PendingPod], int, Domain | None] | None:
        short, ledger = self._books.roster.shortfall(gang), self._ledger
        has_turn = gang in self._gangs.turns.active and not gang.failed_turns
        if not isinstance(short, Shortfall) or short.absent or has_turn:
            return None
        # Members that ask for no GPU are the autoscaler's to see to.
        pods = [it for it in short.waiting if it.uid in waiting and self._could_run(it)]
        if not pods or (gang.nominees and not gang.reserved):
            return None
        self._gangs.kept.lift(gang)
        for pod in short.waiting:
            ledger.drop(pod.uid)
        task = self._task(short, pods)
        if self._new and self._gangs.planner.plan(task, SearchBudget()).complete:
            return None
        idle = {it for it in self._new_until if not ledger.has_slices_on(it)}
        on_busy = dataclasses.replace(task, barred=idle | gang.declined)
        plan = self._gangs.planner.plan(on_busy, SearchBudget(), count=True)
        for pod, node in () if plan.complete else plan.nodes.items():
            self._books.fitter.grant(pod, node, State.HELD)
        least = short.needs.total() - (len(short.waiting) - len(pods)) - len(plan.nodes)
        anchors = [*(node for _, node in task.anchors), *plan.nodes.values()]
        rest = [it for it in pods if it not in plan.nodes]
        return (
            (rest, max(least, 1), self._domain(gang, task.topology_key, anchors)) if rest else None
        )

    def _task(self, short: Shortfall, pods: Sequence[PendingPod]) -> Task:
        """To place all of them, on starting nodes too."""
        gang, suitable = short.gang, self._books.nodes.suitable
        nodes = {
            rules: [*dict.fromkeys([*suitable(rules), *self._new_for(rules)])]
            for rules in {it.spec.rules for it in pods}
        }
        needs = Counter(gang.members[it.uid].name for it in pods)
        task = Task.of(short, gang.declined)
        return dataclasses.replace(task, pods=pods, needs=needs, suitable=nodes)

    def _domain(self, gang: Gang, key: str, anchors: Sequence[str]) -> Domain | None:
        values = (self._books.nodes.labels(node).get(key) for node in anchors)
        return Domain(key, next(filter(None, values), None), str(gang)) if key else None

    def _idle_kinds(self, rules: NodeRules) -> set[Gpu]:
        placer, suitable = self._ledger.placer, self._books.nodes.suitable(rules)
        idle = (
            it for it in self._new_until if it in suitable and not self._ledger.has_slices_on(it)
        )
        cards = {(it.model, it.memory_bytes): it for name in idle for it in placer.node(name).gpus}
        return set(map(_kind_of, cards.values()))


_STARTING = Toleration(key=STARTUP_TAINT, operator="Exists")


def _kind_of(gpu: Gpu) -> Gpu:
    return Gpu(
        uuid="",
        minor=0,
        model=gpu.model,
        memory_bytes=gpu.memory_bytes,
        core=gpu.core,
        memory_percent=gpu.memory_percent,
    )
