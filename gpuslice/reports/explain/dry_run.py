"""A snapshot on which pods are tried. Each one that fits stays, for the next to work around."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count

from msgspec.structs import replace

from gpuslice.domain.request import RequestError
from gpuslice.domain.sharing.planner import Waiting
from gpuslice.kube.api import Api, ApiError
from gpuslice.kube.feed import unbound_pod
from gpuslice.kube.fit.totals import node_objection
from gpuslice.kube.full_pod import FullPod
from gpuslice.kube.nodes import traits_of
from gpuslice.kube.pods import demand_of
from gpuslice.reports.explain.budgets import with_budgets_spent
from gpuslice.reports.explain.change import Change
from gpuslice.reports.explain.partitions import Partitions, is_partition, need_of
from gpuslice.reports.explain.pods import ExplainedPod
from gpuslice.reports.explain.quotas import Quota, QuotaAccount
from gpuslice.reports.snapshot import Snapshot, read_gangs, read_with_pods
from gpuslice.reports.status.reservations import reservations_of
from gpuslice.scheduling.pods import UnboundPod
from gpuslice.scheduling.room.reservations import reservation_on
from gpuslice.scheduling.room.victims import Right
from gpuslice_extender.preemption.clearing import Found, find_clearance
from gpuslice_extender.preemption.planner import Planner


class Newcomer:
    """A pod to be placed, as often as it has replicas."""

    def __init__(self, title: str, pod: ExplainedPod, *, exists: bool = False) -> None:
        """Raises RequestError for a pod that could run nowhere."""
        self.title = title
        self.pod = pod
        # One that exists has passed its quota.
        self.exists = exists
        self.demand = demand_of(pod)
        self.partitions = need_of(pod)
        # The copies of one controller keep off each other's cards.
        self.controller = next((it.uid or title for it in pod.metadata.owner_references), "")
        # Why it got no victims, though some pods have a lower priority.
        self.preemption_note = ""
        # The UIDs of its copies that have been placed.
        self.placed: set[str] = set()
        # And those of the cluster's pods that belong to the same workload.
        self.siblings: set[str] = set()

    def spec(self, uid: str) -> UnboundPod:
        """As a pod on its own, with no gang."""
        return replace(unbound_pod(self.pod), uid=uid, membership=None)


@dataclass(frozen=True)
class Placed:
    uid: str
    node: str
    victims: tuple[str, ...] = ()
    # Whether it needs the room of pods that are on their way out.
    waits: bool = False
    # Whether its partitions have yet to be made.
    needs_cut: bool = False
    # Whether some victims are other teams' borrowers.
    reclaims: bool = False


class DryRun:
    def __init__(self, api: Api, snapshot: Snapshot, pods: Sequence[ExplainedPod]) -> None:
        self.snapshot = snapshot
        self.pods = {pod.metadata.uid: pod for pod in pods}
        self.partitions = Partitions.of(snapshot.nodes.values())
        self._scheduler = snapshot.scheduler
        self._api = api
        self._evictions_by_budget = Counter[str | None]()
        self._traits = {name: traits_of(node) for name, node in snapshot.nodes.items()}
        self._quotas: list[QuotaAccount] = []
        self._uids = (f"explained-{number}" for number in count())
        # By node, the last pod that was judged there, and the objection to it.
        self._objections: dict[str, tuple[ExplainedPod, str | None]] = {}
        # The nodes that the partition planner has chosen for the next copies of a pod.
        self._planned: dict[Newcomer, list[str]] = {}
        by_node: dict[str, list[ExplainedPod]] = {name: [] for name in snapshot.nodes}
        for pod in pods:
            by_node.get(pod.spec.node_name, []).append(pod)
            with suppress(RequestError):
                snapshot.ledger.learn(demand_of(pod))
        self.neighbours = {name: tuple(some) for name, some in by_node.items()}
        # By UID.
        self.reservations = reservations_of(snapshot)
        for uid in self.reservations:
            spec = replace(unbound_pod(self.pods[uid]), membership=None)
            if spec.reserved and (kept := reservation_on(snapshot.ledger, spec, spec.reserved)):
                self._scheduler.track(spec, 0)
                snapshot.ledger.put(uid, kept)

    @classmethod
    async def read(cls, api: Api, change: Change | None = None) -> "DryRun":
        snapshot, pods = await read_with_pods(api, ExplainedPod, (change or Change()).apply)
        await read_gangs(api, snapshot)
        return cls(api, snapshot, pods)

    def new_uid(self) -> str:
        return next(self._uids)

    def enforce(self, quotas: Iterable[Quota]) -> None:
        self._quotas += [QuotaAccount.of(quota, self.pods.values()) for quota in quotas]

    def quota_objection(self, new: Newcomer) -> str | None:
        accounts = () if new.exists else self._quotas
        return next(filter(None, (account.objection(new.pod) for account in accounts)), None)

    def objection(self, pod: ExplainedPod, node: str) -> str | None:
        """What rules the node out, its cards apart."""
        known = self._objections.get(node)
        if known is None or known[0] is not pod:
            objection = node_objection(pod, self.snapshot.nodes[node], self.neighbours[node])
            known = self._objections[node] = pod, objection
        return known[1]

    def tolerable_nodes(self, pod: ExplainedPod) -> list[str]:
        """Those that its selectors, affinity and tolerations allow."""
        rules = pod.node_rules
        return [name for name, traits in self._traits.items() if not rules.objection(traits)]

    async def place(self, new: Newcomer, nodes: Sequence[str], copies: int = 1) -> Placed | None:
        """Place one pod. `copies` is how many will be asked for in all, to plan them together."""
        if self.quota_objection(new):
            return None
        placed = (
            self._schedule(new, nodes)
            or self._partition(new, nodes, copies)
            or await self._preempt(new, nodes)
            or await self._clear(new, nodes)
        )
        if placed:
            self.seat(new, placed)
            self.create(new)
        return placed

    def create(self, new: Newcomer) -> None:
        """Charge the namespace's ResourceQuotas for one more such pod."""
        if not new.exists:
            self._charge(new.pod, 1)

    def seat(self, new: Newcomer, placed: Placed) -> None:
        """Record a pod whose slices the ledger has."""
        metadata = replace(new.pod.metadata, namespace="", name=f"a new pod of {new.title}")
        self.snapshot.pods.setdefault(placed.uid, replace(new.pod, metadata=metadata))
        self._set_neighbours(placed.node, (*self.neighbours[placed.node], new.pod))
        new.placed.add(placed.uid)

    async def search(self, uid: str, right: Right, pods: Mapping[str, FullPod]) -> Found | None:
        api = with_budgets_spent(self._api, self._evictions_by_budget)
        try:
            return await find_clearance(api, self._scheduler, uid, right, pods)
        except ApiError as error:
            if error.status != 403:
                raise
            self.snapshot.forbidden.add("what evictions depend on")
            return None

    async def clear_for(self, uid: str, pods: Mapping[str, FullPod]) -> dict[str, Placed]:
        """Evict for a tracked pod or its gang, as the extender would. `pods` has the members."""
        agenda = self._scheduler.agenda
        for right in agenda.rights(self._scheduler.pods[uid], 0):
            found = await self.search(uid, right, pods)
            if found and self.nominate(found):
                victims = [self.pods[it] for it in found.clearance.victims if it in self.pods]
                keys = tuple(sorted(it.metadata.key for it in victims))
                for victim in victims:
                    self._vacate(victim)
                return {
                    uid: Placed(
                        uid, it.node, keys * (not index), waits=True, reclaims=bool(found.reclaims)
                    )
                    for index, (uid, it) in enumerate(found.clearance.members.items())
                }
        return {}

    def nominate(self, found: Found) -> bool:
        if kept := self._scheduler.agenda.nominate(found.search, found.clearance, 0):
            self._evictions_by_budget.update(map(found.budgets.of.get, found.clearance.victims))
        return kept

    def release(self, uids: Iterable[str]) -> None:
        """Pods that are about to be tried are not kept out by their own reservations."""
        for uid in self.reservations.keys() & uids:
            self.snapshot.ledger.drop_reservation(uid)

    def remove(self, *pods: ExplainedPod) -> None:
        """Take some of the cluster's pods away."""
        for pod in pods:
            self.snapshot.ledger.drop(pod.metadata.uid)
            self._vacate(pod)

    @contextmanager
    def what_if(self) -> Iterator[None]:
        """Whatever is placed or removed inside is undone."""
        saved = dict(self.pods), dict(self.neighbours), self._quotas, self.partitions
        pending, evictions = set(self._scheduler.pods), self._evictions_by_budget.copy()
        with self.snapshot.ledger.what_if():
            yield
            for uid in self._scheduler.pods.keys() - pending:
                self._scheduler.pod_withdrawn(uid)
        self.pods, self.neighbours, self._quotas, self.partitions = saved
        self._evictions_by_budget = evictions
        self._objections.clear()
        self._planned.clear()

    def _schedule(self, new: Newcomer, nodes: Sequence[str]) -> Placed | None:
        planned = self.partitions.sites if isinstance(new.partitions, Waiting) else {}
        suitable = [it for it in nodes if it not in planned and not self.objection(new.pod, it)]
        for some in self._by_preference(new.pod, suitable):
            uid = next(self._uids)
            spec = UnboundPod(
                uid=uid,
                demand=new.demand,
                namespace=new.pod.metadata.namespace,
                priority=new.pod.spec.priority,
                controller=new.controller,
            )
            self._scheduler.filter(spec, some, 0, pick=True)
            if hold := self.snapshot.ledger.get(uid):
                return Placed(uid, hold.node)
            self._scheduler.pod_gone(uid, 0)
        return None

    def _by_preference(self, pod: ExplainedPod, nodes: list[str]) -> list[list[str]]:
        """kube-scheduler weighs soft affinity and soft taints above packing."""
        rules = pod.node_rules
        if not self._scheduler.nodes.has_favourites(rules):
            return [nodes] if nodes else []
        tiers: dict[tuple[int, int], list[str]] = {}
        for name in nodes:
            tiers.setdefault(rules.preference(self._traits[name]), []).append(name)
        return [tiers[preference] for preference in sorted(tiers, reverse=True)]

    def _partition(self, new: Newcomer, nodes: Sequence[str], copies: int) -> Placed | None:
        if not isinstance(need := new.partitions, Waiting):
            return None
        allowed = set(nodes)

        def may_run(pod: ExplainedPod, node: str, others: Sequence[ExplainedPod]) -> bool:
            beside = (*self.neighbours[node], *others)
            return node in allowed and not node_objection(
                pod, self.snapshot.nodes[node], beside, is_partition
            )

        if not self._planned.get(new):
            self._planned = {new: self.partitions.plan(new.pod, need, copies, may_run)}
        if not self._planned[new]:
            return None
        node = self._planned[new].pop(0)
        self.partitions = self.partitions.with_pod(need, node)
        return Placed(next(self._uids), node, needs_cut=bool(self.objection(new.pod, node)))

    async def _preempt(self, new: Newcomer, nodes: Sequence[str]) -> Placed | None:
        """As in the extender, a nomination keeps the room, and its victims count as leaving."""
        pod, uid = new.pod, next(self._uids)
        spec = new.spec(uid)
        outranks = any(it.spec.priority < spec.priority for it in self.snapshot.pods.values())
        if not (new.demand.containers and spec.may_preempt and outranks):
            return None
        if self._scheduler.teams.has(spec.namespace):
            return None
        pending, preemption = self._scheduler.track(spec, 0), self._scheduler.preemption
        open_nodes = sorted(set(nodes).intersection(self.tolerable_nodes(pod)))
        try:
            planner = Planner(
                with_budgets_spent(self._api, self._evictions_by_budget), self._scheduler
            )
            plan = await planner.plan(pending, pod, dict.fromkeys(open_nodes, ()))
        except ApiError as error:
            if error.status != 403:
                raise
            plan, new.preemption_note = None, f"Preemption is not checked: {error.message}"
        if plan and all(victim.uid in self.pods for victim in plan.victims):
            going = {it.uid for it in (*plan.eviction.victims, *plan.eviction.leaving)}
            staying = [it for it in self.neighbours[plan.node] if it.metadata.uid not in going]
            # The planner reads the cluster, which lacks the pods that were placed here.
            fits = not node_objection(pod, self.snapshot.nodes[plan.node], staying)
            if fits and preemption.nominate(pending, plan.node, plan.eviction, 0):
                self._evictions_by_budget.update(
                    str(key) for it in plan.eviction.victims for key in it.draws
                )
                for victim in plan.victims:
                    self._vacate(self.pods[victim.uid])
                return Placed(uid, plan.node, tuple(it.key for it in plan.victims), waits=True)
        harms = (harm for _, harm in preemption.least_harm(pending, open_nodes))
        if not new.preemption_note and any(harm and harm[1] for harm in harms):
            new.preemption_note = (
                "It evicts nobody, though pods of lower priority hold GPU room: a disruption "
                "budget or an affinity keeps them, or they would free too little else."
            )
        self._scheduler.pod_gone(uid, 0)
        return None

    async def _clear(self, new: Newcomer, nodes: Sequence[str]) -> Placed | None:
        """For a pod of a team, or at the cost of a gang."""
        scheduler, uid = self._scheduler, next(self._uids)
        concerned = scheduler.teams.has(new.pod.metadata.namespace) or any(scheduler.gangs.roster)
        if not (concerned and new.demand.containers):
            return None
        scheduler.track(new.spec(uid), 0).declined = self.snapshot.nodes.keys() - nodes
        if placed := (await self.clear_for(uid, {uid: new.pod})).get(uid):
            new.preemption_note = ""
        else:
            scheduler.pod_gone(uid, 0)
        return placed

    def _vacate(self, pod: ExplainedPod) -> None:
        if self.pods.pop(pod.metadata.uid, None) is None:
            return
        self._charge(pod, -1)
        if (node := pod.spec.node_name) in self.neighbours:
            self._set_neighbours(node, tuple(it for it in self.neighbours[node] if it is not pod))
        if node in self.partitions.sites and isinstance(need := need_of(pod), Waiting):
            self.partitions = self.partitions.without_pod(need, node)

    def _set_neighbours(self, node: str, pods: tuple[ExplainedPod, ...]) -> None:
        self.neighbours[node] = pods
        self._objections.pop(node, None)

    def _charge(self, pod: ExplainedPod, times: int) -> None:
        self._quotas = [account.charged(pod, times) for account in self._quotas]
