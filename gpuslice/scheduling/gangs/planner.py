"""Choose a node for each member that a gang needs: as few nodes as will do."""

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice

from gpuslice.domain.gang import MAX_GANG_SIZE, Membership
from gpuslice.domain.node_rules import NodeRules
from gpuslice.domain.placement import SearchBudget
from gpuslice.domain.refusal import Cause, Refusal
from gpuslice.domain.steps import Steps, finish
from gpuslice.scheduling.gangs.domains import (
    Domain,
    Supply,
    levels_of,
    preferred_by,
    ranked,
    required_by,
)
from gpuslice.scheduling.gangs.seating import Filling, Seating, Shape
from gpuslice.scheduling.placing.waitlist import NODES_PER_STEP
from gpuslice.scheduling.pods import PendingPod
from gpuslice.scheduling.promise import State
from gpuslice.scheduling.state.books import Books
from gpuslice.scheduling.state.roster import Shortfall

MAX_DOMAINS_TRIED = 16
# Before those, this many of each preferred level.
_MAX_PREFERRED_TRIED = 4
# Members beyond the minimum are planned this many at a time.
MAX_EXTRAS = 64
# Members that differ in more ways than this are not all looked at before a plan is tried.
_MAX_SHAPES_ESTIMATED = 8
# Nodes that only seemed to have room for a member, as can happen to one of several containers.
_MAX_NODES_IN_VAIN = 16

# Frees room for a pod on a node that is allowed, and returns the nodes that have gained some.
MakeRoom = Callable[[PendingPod, Callable[[str], bool]], Steps[Collection[str]]]


@dataclass(frozen=True, kw_only=True)
class Task:
    # By rank.
    pods: Sequence[PendingPod]
    # How many of them must be placed, by the name of their gang. Empty means any one.
    needs: Counter[str] = field(default_factory=Counter)
    # How many may be placed when nothing is needed.
    most: int = 1
    # The siblings that have a node already.
    anchors: Sequence[tuple[Membership, str]] = ()
    topology_key: str = ""
    # Further keys, the widest first, of which they had better have few values.
    preferred: tuple[str, ...] = ()
    # By UID: the only nodes that a pod may use.
    only: Mapping[str, Collection[str]] = field(default_factory=dict)
    # In place of the nodes that some rules allow now.
    suitable: Mapping[NodeRules, Collection[str]] = field(default_factory=dict)
    barred: Collection[str] = ()
    # Whether a pod could be on a node as it is, by what the ledger does not count.
    is_clear: Callable[[PendingPod, str], bool] = lambda pod, node: True

    @classmethod
    def of(cls, short: Shortfall, barred: Collection[str] = (), most: int = MAX_EXTRAS) -> "Task":
        members = short.gang.members
        return cls(
            pods=short.waiting,
            needs=short.needs,
            most=most,
            barred=barred,
            anchors=[(members[uid], it.node) for uid, it in short.placed.items()],
            topology_key=required_by(short.gang.stated) or _common_affinity(short.waiting),
            preferred=preferred_by(short.gang.stated),
        )

    @property
    def least(self) -> int:
        return self.needs.total() or 1

    @property
    def least_compute(self) -> int:
        """In percent of a card."""
        return sum(sorted(pod.demand.compute for pod in self.pods)[: self.least])


class GangPlanner:
    def __init__(self, books: Books) -> None:
        self._ledger = books.ledger
        self._nodes = books.nodes
        self._fitter = books.fitter
        self._partitions = books.partitions

    def plan(self, task: Task, budget: SearchBudget, *, count: bool = False) -> Seating:
        """A complete plan is held in the ledger. With `count`, another says which members fit."""
        best, shapes = Seating(), shapes_of(task)
        for domain, room in self._closest_first(task, budget):
            if room < task.least and not count:
                best.at_max = best.at_max or self._fitter.at_limit(shapes[0][0])
                break
            for order in _orders(shapes, lambda: best.stuck):  # noqa: B023
                with self._ledger.what_if() as trial:
                    plan = finish(self.fill(task, order, domain, budget))
                    if plan.complete:
                        trial.commit()
                        return plan
                if len(plan.nodes) > len(best.nodes) or not best.stuck:
                    best = plan
        return best

    def domains(self, task: Task, budget: SearchBudget) -> Steps[list[Domain]]:
        """Those of the required level, the best first. No preference is worth an eviction."""
        return self._ranked(task, (), (yield from self._supply(task, budget)))

    def _closest_first(self, task: Task, budget: SearchBudget) -> list[Domain]:
        """Those of the narrowest preferred level that hold as many members as any, and so on up."""
        supply = finish(self._supply(task, budget))
        domains = self._ranked(task, (), supply)[:MAX_DOMAINS_TRIED]
        enough = max(domains[0].room if domains else 0, task.least)
        for depth in range(len(task.preferred)):
            closer = self._ranked(task, task.preferred[: depth + 1], supply)
            # A bound member on a node with no such label must not free the rest from its domain.
            inside = (it for it in closer if _is_within(it, domains) and it.room >= enough)
            domains[:0] = [*islice(inside, _MAX_PREFERRED_TRIED)]
        return domains

    def _supply(self, task: Task, budget: SearchBudget) -> Steps[list[Supply]]:
        supply = []
        for shape in shapes_of(task)[:_MAX_SHAPES_ESTIMATED]:
            yield
            copies = self._copies(shape[0], self.allowed(task, shape[0]), budget)
            supply.append(Supply(len(shape), copies))
        return supply

    def _ranked(self, task: Task, preferred: Sequence[str], supply: list[Supply]) -> list[Domain]:
        keys = [*filter(None, [task.topology_key]), *preferred]
        unseen = len(task.pods) - sum(it.members for it in supply)
        return ranked(self._nodes, keys, (node for _, node in task.anchors), supply, unseen)

    def fill(
        self,
        task: Task,
        shapes: Sequence[Shape],
        domain: Collection[str],
        budget: SearchBudget,
        make_room: MakeRoom | None = None,
    ) -> Steps[Seating]:
        """Hold a slice for each member that fits, until the task is done."""
        filling = Filling(self._nodes, task.needs, task.most, task.anchors, task.preferred)
        for at, shape in enumerate(shapes, 1):
            pod = shape[0]
            queue = shape[: filling.wanted(pod)]
            filling.to_come = (
                shapes[at:] if task.preferred or levels_of(pod.spec.membership).set_key else ()
            )
            nodes = dict.fromkeys(it for it in self.allowed(task, pod) if queue and it in domain)
            yield from self._spread_over(task, [*nodes], queue, filling, budget)
            allowed = partial(filling.admits_among, nodes, pod)
            while queue and make_room and (roomier := (yield from make_room(pod, allowed))):
                nodes_left = sorted(filter(allowed, roomier))
                yield from self._spread_over(task, nodes_left, queue, filling, budget)
            if queue and not filling.plan.stuck:
                filling.plan.stuck = pod
                filling.plan.at_max = filling.plan.at_max or self._fitter.at_limit(pod)
        filling.plan.complete = len(filling.plan.nodes) >= task.least
        return filling.plan

    def allowed(self, task: Task, pod: PendingPod) -> list[str]:
        nodes = task.only.get(pod.uid, task.suitable.get(pod.spec.rules))
        return [
            node
            for node in (self._nodes.suitable(pod.spec.rules) if nodes is None else nodes)
            if node not in task.barred
        ]

    def _copies(
        self, pod: PendingPod, nodes: Sequence[str], budget: SearchBudget
    ) -> dict[str, int]:
        budget.steps -= 1 + len(nodes) / NODES_PER_STEP
        copies = self._ledger.placer.copies(self._fitter.demand(pod), nodes) if nodes else ()
        if wanted := pod.demand.only_partitions:
            copies = [
                min(n, self._partitions.copies(it, wanted))
                for it, n in zip(nodes, copies, strict=True)
            ]
        most = 1 if pod.spec.membership and pod.spec.membership.apart else MAX_GANG_SIZE
        return {node: min(some, most) for node, some in zip(nodes, copies, strict=True) if some}

    def _spread_over(
        self, task: Task, nodes: Sequence[str], queue: Shape, filling: Filling, budget: SearchBudget
    ) -> Steps[None]:
        """Take from `queue` those that fit."""
        if not (queue and nodes):
            return
        # To try one node takes less than to look at all.
        copies = self._copies(queue[0], nodes, budget) if nodes[1:] else {nodes[0]: len(queue)}
        in_vain = 0
        yield
        for node in (
            it
            for some in filling.by_domain(queue, copies)
            for it in self._in_order(queue, some, filling)
        ):
            for placed in range(min(copies[node], len(queue))):
                yield
                pod = queue[0]
                hosted = self._ledger.placer.node(node).hosts(pod.demand)
                if not (hosted and filling.admits(pod, node) and task.is_clear(pod, node)):
                    break
                outcome = self._fitter.grant(pod, node, State.HELD, budget)
                if isinstance(outcome, Refusal):
                    if outcome.cause in (Cause.TEAM_MAX, Cause.NO_TEAM):
                        filling.plan.at_max = outcome
                    in_vain += not placed
                    break
                filling.add(queue.pop(0), node, outcome)
            if not queue or in_vain > _MAX_NODES_IN_VAIN or self._fitter.at_limit(queue[0]):
                return

    def _in_order(self, queue: Shape, copies: Mapping[str, int], filling: Filling) -> Iterator[str]:
        """The roomiest node, until one can take all that are left: then the tightest of those."""
        pod, names = queue[0], list(copies)
        if not names[1:]:
            yield from names
            return
        scores = self._ledger.placer.score(self._fitter.demand(pod), names, SearchBudget(1))
        score, preference = (
            dict(zip(names, scores, strict=True)),
            self._nodes.suitable(pod.spec.rules),
        )
        tiers: dict[tuple[tuple[int, int], bool], list[str]] = {}
        for node in sorted(names, key=lambda it: (copies[it], score[it])):
            tiers.setdefault((preference.get(node, (0, 0)), node in filling.used), []).append(node)
        for tier in sorted(tiers, reverse=True):
            left = tiers[tier]
            while left:
                if copies[left[-1]] < len(queue) or (copies[left[-1]] == 1 == len(queue)):
                    yield left.pop()
                    continue
                enough = [it for it in left if copies[it] >= len(queue)]
                # One pod alone goes where the packing policy would put it.
                node = min(enough, key=lambda it: (copies[it] * (len(queue) > 1), -score[it]))
                left.remove(node)
                yield node


def _is_within(domain: Domain, wider: Iterable[Domain]) -> bool:
    node = next(iter(domain.nodes))
    return any(node in it.nodes for it in wider)


def lead_of(members: Iterable[PendingPod]) -> PendingPod:
    """The one whose right to evict is the gang's: the least urgent that asks for a GPU."""
    return min(members, key=lambda pod: (not pod.demand.takes_cards, pod.spec.priority, pod.rank))


def shapes_of(task: Task) -> list[Shape]:
    """Members that can stand in for each other: those confined to some nodes, then the largest."""
    shapes: dict[Hashable, Shape] = {}
    for pod in task.pods:
        spec, own = pod.spec, pod.uid in task.only and pod.uid
        shapes.setdefault((spec.demand, spec.rules, spec.membership, own), []).append(pod)
    return sorted(
        shapes.values(), key=lambda it: (it[0].uid in task.only, _size(it[0])), reverse=True
    )


def _size(pod: PendingPod) -> tuple[int, ...]:
    requests = [each.request for each in pod.demand.containers]
    return (
        sum(each.count for each in requests),
        sum(each.memory_ratio for each in requests),
        sum(each.memory_bytes for each in requests),
        pod.demand.cpu_millis,
        pod.demand.ram_bytes,
    )


def _orders(shapes: list[Shape], stuck: Callable[[], PendingPod | None]) -> Iterator[list[Shape]]:
    """Largest first; then the one that found no room first; then smallest first."""
    yield shapes
    if len(shapes) > 1:
        yield sorted(shapes, key=lambda shape: stuck() not in shape)
        yield shapes[::-1]


def _common_affinity(pods: Sequence[PendingPod]) -> str:
    """The topology key of a required affinity that ties all the members together."""
    terms = next((pod.spec.follows for pod in pods if pod.spec.follows), ())
    if len(terms) != 1:
        return ""
    selector, key = terms[0]
    leads = [selector.matches(pod.spec.labels) for pod in pods]
    tied = all(it or pod.spec.follows == terms for it, pod in zip(leads, pods, strict=True))
    return key if any(leads) and tied else ""
