"""Search for room with what only the API server knows. The extender and `explain` both do this.

Reading every node would take too long. So a search first goes by the books alone. Only its plan's
nodes and victims are then read, and it is repeated with those facts until they bear a plan out.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import TypeVar

from msgspec.structs import replace

from gpuslice.domain.steps import Steps
from gpuslice.kube.fit.budgets import budget_of
from gpuslice.kube.fit.inspection import Inspector
from gpuslice.kube.fit.reader import Reader
from gpuslice.kube.fit.replacements import unfit_moves
from gpuslice.kube.fit.survey import Surveyor
from gpuslice.kube.fit.totals import requests_of, shortfall
from gpuslice.kube.full_pod import FullPod
from gpuslice.kube.jobs import why_job_would_fail
from gpuslice.scheduling.plan import Blocked, Budgets, Facts, NodeFacts, Plan, Remedy
from gpuslice.scheduling.scheduler import Scheduler

MAX_ROUNDS = 32
# From then on, every other round makes do with the nodes that have been read.
_FREE_ROUNDS = 6
_DECLINED_NODES_READ = 16
_SECONDS_A_TURN = 0.002

T = TypeVar("T")


async def paced(steps: Steps[T]) -> T:
    """Let the event loop run between the steps."""
    try:
        while True:
            until = time.monotonic() + _SECONDS_A_TURN
            while time.monotonic() < until:
                next(steps)
            await asyncio.sleep(0)
    except StopIteration as stop:
        result: T = stop.value
        return result


@dataclass(frozen=True)
class Found:
    plan: Plan
    # By UID: the victims that are still there, and the disruption budget of each that has one.
    victims: Mapping[str, FullPod]
    budgets: Mapping[str, str]
    facts: Facts
    neighbour: FullPod | None = None


class Inquiry:
    """It keeps what it has learned, so make one for each claim."""

    def __init__(self, reader: Reader, scheduler: Scheduler, clock: Callable[[], float]) -> None:
        # Why the last plan that was turned down could not be carried out, if a pod is to blame.
        self.objection = ""
        # Whether a disruption budget was that reason, which may soon allow more.
        self.met_a_budget = False
        self._reader = reader
        self._view, self._room = scheduler.view, scheduler.room
        self._clock = clock
        self._surveyor = Surveyor(reader, scheduler.view)
        self._nodes: dict[str, NodeFacts] = {}
        self._barred: set[str] = set()
        self._budget_of: dict[str, str] = {}
        self._allowed: dict[str, int] = {}

    @property
    def budgets(self) -> Budgets:
        return Budgets(self._budget_of, self._allowed)

    async def find(self, uid: str, remedy: Remedy, barred: Iterable[str] = ()) -> Found | Blocked:
        """For a pod, or for the gang of this member."""
        self._barred, outcome = set(barred), Blocked()
        if remedy.preempts and (spec := self._view.unbound(uid)) and self._view.declined(uid):
            pods, own = await self._reader.unbound([spec]), self._view.claimants(uid)
            for node in (
                list(islice(self._view.declined(uid), _DECLINED_NODES_READ)) if pods else ()
            ):
                await self._learn(node, [*pods.values()], own)
        for number in range(MAX_ROUNDS):
            known_only = number >= _FREE_ROUNDS and number % 2 == 0
            facts = Facts(
                budgets=self.budgets, barred=frozenset(self._barred), nodes={**self._nodes}
            )
            facts = replace(facts, known_only=known_only)
            plan = await paced(self._room.find(uid, remedy, self._clock(), facts))
            if isinstance(plan, Blocked):
                outcome = plan
                if not known_only:
                    break
            elif (verdict := await self.check(plan)) is not None:
                return verdict
        return outcome

    async def check(self, plan: Plan) -> Found | Blocked | None:
        """None if the facts speak against the plan, and a search with them may find another."""
        members = await self._members(plan)
        if members is None:
            return Blocked()
        if not await self._has_room(plan, members):
            return None
        if plan.is_needless:
            return Blocked()
        victims = await self._reader.bound({it.uid: it.promise for it in plan.victims})
        if not await self.within_budgets(victims.values()):
            return None
        if plan.destinations and not await self._can_move(plan, members):
            return None
        if plan.remedy is Remedy.RELEASE and not await self.jobs_survive(victims.values()):
            return Blocked()
        neighbour = None
        if named := plan.neighbour:
            neighbour = (await self._reader.bound({named.uid: named.promise})).get(named.uid)
            if neighbour is None or neighbour.metadata.deletion_timestamp:
                return Blocked()
        budgets = {it: key for it in victims if (key := self._budget_of.get(it))}
        return Found(plan, victims, budgets, Facts(nodes={**self._nodes}), neighbour)

    async def within_budgets(self, victims: Collection[FullPod]) -> bool:
        """The rest of a namespace is read only once one of its budgets is in the way."""
        await self._note_budgets(victims)
        draws = Counter(filter(None, (self._budget_of.get(it.metadata.uid) for it in victims)))
        spent = [key for key, count in draws.items() if count > self._allowed.get(key, 0)]
        for key in spent:
            self.met_a_budget = True
            self.objection = f"disruption budget {key} does not let {draws[key]} pod(s) go"
            await self._note_budgets(await self._reader.pods_in(key.partition("/")[0]))
        return not spent

    async def jobs_survive(self, victims: Collection[FullPod]) -> bool:
        for pod in victims:
            if why := await why_job_would_fail(self._reader.api, pod, victims):
                self.objection = f"{pod.metadata.name} stays, since {why}"
                return False
        return True

    async def _note_budgets(self, pods: Collection[FullPod]) -> None:
        for pod in pods:
            budgets = await self._reader.budgets(pod.metadata.namespace)
            if key := budget_of(pod, budgets):
                self._budget_of[pod.metadata.uid] = key
                self._allowed |= {it.metadata.key: self._reader.allowance(it) for it in budgets}

    async def _members(self, plan: Plan) -> dict[str, FullPod] | None:
        """Only pods that really wait may cost others their lives, so no caller's word is taken."""
        uids = plan.placements or ([plan.claimant.uid] if plan.claimant else [])
        specs = [it for it in map(self._view.unbound, uids) if it]
        pods = await self._reader.unbound(specs)
        real = (
            _waits(pod) and pod.spec.priority == it.priority
            for it in specs
            if (pod := pods.get(it.uid))
        )
        return pods if len(pods) == len(uids) and all(real) else None

    async def _has_room(self, plan: Plan, members: Mapping[str, FullPod]) -> bool:
        evicted = {victim.uid for victim in plan.victims}
        going, on_node = evicted.union(plan.awaited), dict[str, list[FullPod]]()
        for uid, promise in plan.placements.items():
            on_node.setdefault(promise.node, []).append(members[uid])
        own = self._view.claimants(plan.claimant.uid) if plan.claimant else ()
        has_room = True
        for node, pods in on_node.items():
            is_news = await self._learn(node, pods, {*own, *plan.displaced})
            facts = self._nodes.get(node)
            has_room &= facts is not None and node not in self._barred
            if facts and is_news:
                has_room &= _agrees(facts, pods, evicted, going.union(plan.displaced))
        if not has_room:
            return False
        # On the nodes that it has vouched for, kube-scheduler has checked the rest itself.
        sited = [(members[uid], it.node) for uid, it in plan.placements.items()]
        unchecked = [it for it in sited if it[1] not in self._view.vouched(it[0].metadata.uid)]
        refused = set[str]().union(
            *await Inspector(self._reader, self._view).refusals(unchecked, going)
        )
        self._barred |= refused
        return not refused

    async def _learn(self, node: str, pods: Sequence[FullPod], ignored: Collection[str]) -> bool:
        """Whether the search has yet to be told something about the node."""
        await asyncio.sleep(0)
        old, new = self._nodes.get(node), await self._surveyor.facts_of(node, pods, ignored)
        if new is None:
            self._barred.add(node)
            return False
        if old:
            new = replace(
                new, must_go=old.must_go | new.must_go, must_stay=old.must_stay | new.must_stay
            )
        self._nodes[node] = new
        return new != old

    async def _can_move(self, plan: Plan, members: Mapping[str, FullPod]) -> bool:
        destinations = {uid: it.node for uid, it in plan.destinations.items()}
        arriving = [(members[uid], it.node) for uid, it in plan.placements.items()]
        unfit = await unfit_moves(self._reader, self._view, destinations, arriving)
        for uid, each in unfit.items():
            self.objection = each.reason
            self._room.bar(uid, each.nodes, self._clock())
        return not unfit


def _waits(pod: FullPod) -> bool:
    return not (pod.spec.node_name or pod.finished or pod.metadata.deletion_timestamp)


def _agrees(facts: NodeFacts, pods: Sequence[FullPod], evicted: set[str], going: set[str]) -> bool:
    """Whether a plan that was made without these facts is as good with them."""
    wanted = sum(map(requests_of, pods), Counter[str]())
    staying = (it for uid, it in facts.requests.items() if uid not in going)
    lacks = shortfall(wanted, facts.allocatable, staying)
    return facts.must_go <= going and not (evicted & facts.must_stay or facts.gone - going or lacks)
