"""A snapshot on which pods are tried. Each one that fits stays, for the next to work around."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import count

from msgspec.structs import replace

from gpuslice.domain.kept_room import decode_kept
from gpuslice.domain.names import KEPT_ROOM
from gpuslice.domain.request import RequestError
from gpuslice.domain.sharing.planner import Waiting
from gpuslice.domain.steps import Steps, finish
from gpuslice.kube.api import Api, ApiError
from gpuslice.kube.feed import unbound_pod
from gpuslice.kube.fit.clashes import clash_objection
from gpuslice.kube.fit.device_claims import DeviceClaims
from gpuslice.kube.fit.inquiry import Found, Inquiry, paced
from gpuslice.kube.fit.reader import Reader
from gpuslice.kube.full_pod import FullPod
from gpuslice.kube.marks import marks_of
from gpuslice.kube.nodes import traits_of
from gpuslice.kube.pods import demand_of
from gpuslice.reports.explain.change import Change
from gpuslice.reports.explain.claims import read_device_claims
from gpuslice.reports.explain.imagined import ImaginedReader
from gpuslice.reports.explain.newcomer import Newcomer, Placed
from gpuslice.reports.explain.objections import Totals
from gpuslice.reports.explain.partitions import Partitions, is_partition, need_of
from gpuslice.reports.explain.pods import ExplainedPod
from gpuslice.reports.explain.quotas import NamespaceLimits, read_limits
from gpuslice.reports.pacing import Allowance, Pace
from gpuslice.reports.snapshot import Snapshot, read_consents, read_gangs, read_with_pods
from gpuslice.reports.status.reservations import reservations_of
from gpuslice.scheduling.plan import Blocked, Plan, Protection, Remedy, Stale
from gpuslice.scheduling.pods import UnboundPod
from gpuslice.scheduling.promise import State
from gpuslice_extender.webhook.installed import installed_patience


class DryRun:
    def __init__(
        self, api: Api, snapshot: Snapshot, pods: Sequence[ExplainedPod], *, learned: bool = False
    ) -> None:
        """`learned` says that the packing policy knows the pods already."""
        if not learned:
            finish(_learning(snapshot, pods))
        self.snapshot = snapshot
        self.pods = {pod.metadata.uid: pod for pod in pods}
        self.partitions = Partitions.of(snapshot.nodes.values())
        # Read only once a pod has a resource claim.
        self.device_claims: DeviceClaims | None = None
        # By key, the node of the first placed pod that uses each ResourceClaim.
        self._claimed: dict[str, str] = {}
        self._scheduler = snapshot.scheduler
        self._api = api
        self._evictions_by_budget = Counter[str]()
        self._traits = {name: traits_of(node) for name, node in snapshot.nodes.items()}
        self.totals = Totals(snapshot.nodes)
        # By namespace. Replace it to change it.
        self.limits: Mapping[str, NamespaceLimits] = {}
        # For the searches for room, which in a large cluster can take seconds.
        self.allowance = Allowance()
        self._uids = (f"explained-{number}" for number in count())
        # By node, the last pod that was judged there, and the objection to it.
        self._objections: dict[str, tuple[ExplainedPod, str | None]] = {}
        # The nodes that the partition planner has chosen for the next copies of a pod.
        self._planned: dict[Newcomer, list[str]] = {}
        by_node: dict[str, list[ExplainedPod]] = {name: [] for name in snapshot.nodes}
        for pod in pods:
            by_node.get(pod.spec.node_name, []).append(pod)
        self.neighbours = {name: tuple(some) for name, some in by_node.items()}
        # By UID.
        self.reservations = reservations_of(snapshot)
        kept = (
            decode_kept(it.metadata.annotations.get(KEPT_ROOM)) for it in snapshot.nodes.values()
        )
        for uid in self.pods.keys() & {
            *self.reservations,
            *(it.uid for some in kept for it in some),
        }:
            if not (pod := self.pods[uid]).spec.node_name:
                self._scheduler.keep_room_for(unbound_pod(pod), snapshot.now)
        self._scheduler.room.take_over(snapshot.now)

    @classmethod
    async def read(cls, api: Api, change: Change | None = None) -> "DryRun":
        edit, patience = (change or Change()).apply, await installed_patience(api)
        snapshot, pods = await read_with_pods(api, ExplainedPod, edit, patience)
        return await cls.of(api, snapshot, pods)

    @classmethod
    async def of(
        cls, api: Api, snapshot: Snapshot, pods: Sequence[ExplainedPod], pace: Pace = paced
    ) -> "DryRun":
        """Reads what else decides where the snapshot's pods go."""
        await read_gangs(api, snapshot)
        await read_consents(api, snapshot)
        await pace(_learning(snapshot, pods))
        dry_run = cls(api, snapshot, pods, learned=True)
        if any(pod.spec.resource_claims for pod in pods):
            dry_run.device_claims = await read_device_claims(api, snapshot)
        return dry_run

    def warming_up(self) -> Steps[None]:
        """Work out now what the first explanation would have to."""
        for name, beside in self.neighbours.items():
            self.totals.free_on(name, beside)
            yield
        yield from self._scheduler.warm_up()
        if self.snapshot.quotas:
            yield
            _ = self.snapshot.fair_shares

    @property
    def has_placed(self) -> bool:
        """Whether pods that were tried hold slices."""
        return bool(self.snapshot.view.promises(State.HELD))

    def new_uid(self) -> str:
        return next(self._uids)

    def enforce(self, namespace: str, limits: NamespaceLimits) -> None:
        self.limits = {**self.limits, namespace: limits}

    async def read_limits(self, namespace: str) -> None:
        if namespace not in self.limits:
            self.enforce(namespace, await read_limits(self._api, namespace, self.pods.values()))

    def quota_objection(self, new: Newcomer) -> str | None:
        limits = None if new.exists else self.limits.get(new.pod.metadata.namespace)
        return limits.objection(new.pod) if limits else None

    def objection(self, pod: ExplainedPod, node: str) -> str | None:
        """What rules the node out, its cards apart."""
        known = self._objections.get(node)
        if known is None or known[0] is not pod:
            known = self._objections[node] = pod, self.objection_beside(pod, node)
        return known[1]

    def objection_beside(
        self,
        pod: ExplainedPod,
        name: str,
        others: Iterable[ExplainedPod] = (),
        ignoring: Callable[[str], bool] = lambda resource: False,
    ) -> str | None:
        """If `others` were on the node too."""
        node, there, more = self.snapshot.nodes[name], self.neighbours[name], [*others]
        beside = (*there, *more)
        return (
            self.rules_objection(pod, name)
            or next(self.totals.lacks(pod, name, there, more, lambda it: not ignoring(it)), None)
            or clash_objection(pod, node, beside)
            or self.claim_objection(pod, name, beside)
        )

    def rules_objection(self, pod: ExplainedPod, node: str) -> str | None:
        return pod.node_rules.objection(self._traits[node])

    def claim_objection(
        self, pod: ExplainedPod, node: str, beside: Iterable[ExplainedPod]
    ) -> str | None:
        if not (self.device_claims and pod.spec.resource_claims):
            return None
        return self.device_claims.objection(
            pod.claimant,
            self._traits[node],
            (other.claimant for other in beside),
            has_left=lambda uid: uid in self.snapshot.pods and uid not in self.pods,
            elsewhere=[key for key, its_node in self._claimed.items() if its_node != node],
        )

    def tolerable_nodes(self, pod: ExplainedPod) -> list[str]:
        """Those that its selectors, affinity and tolerations allow."""
        rules = pod.node_rules
        return [name for name, traits in self._traits.items() if not rules.objection(traits)]

    async def place(self, new: Newcomer, nodes: Sequence[str], copies: int = 1) -> Placed | None:
        """Place one pod. `copies` is how many will be asked for in all, to plan them together."""
        if self.quota_objection(new):
            return None
        untied = nodes
        for tie in new.ties:
            untied = [it for it in untied if it not in tie.nodes]
            nodes = [it for it in nodes if not (tie.holdup and it in tie.nodes)]
        placed = (
            self._schedule(new, untied)
            or self._partition(new, untied, copies)
            or await self._evict_for(new, nodes)
        )
        if placed:
            self.seat(new, placed)
            self.create(new)
        return placed

    def has_room(self, new: Newcomer, nodes: Sequence[str]) -> bool:
        """Whether the scheduler would place it at once, with no eviction."""
        with self.what_if():
            return self._schedule(new, nodes) is not None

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
        for claim in new.pod.spec.resource_claims or ():
            key = f"{new.pod.metadata.namespace}/{claim.resource_claim_name}"
            if claim.resource_claim_name and key not in self._claimed:
                self._claimed = self._claimed | {key: placed.node}
                self._objections.clear()

    def reader(self, imagined: Mapping[str, FullPod] = {}) -> Reader:
        return ImaginedReader(
            self._api, self.snapshot, self.pods, imagined, self._evictions_by_budget
        )

    def inquiry(self, imagined: Mapping[str, FullPod] = {}) -> Inquiry:
        return Inquiry(self.reader(imagined), self._scheduler, lambda: self.snapshot.now)

    async def search(
        self, uid: str, remedy: Remedy, pods: Mapping[str, FullPod], barred: Iterable[str] = ()
    ) -> Found | Blocked:
        """As the extender would, for a tracked pod or its gang. `pods` has the members."""
        try:
            search = self.inquiry(pods).find(uid, remedy, barred)
            return await self.allowance.spend_on(search) or Blocked()
        except ApiError as error:
            if error.status != 403:
                raise
            self.snapshot.forbidden.add("what evictions depend on")
            return Blocked()

    async def evict_for(
        self, uid: str, pods: Mapping[str, ExplainedPod], barred: Collection[str] = ()
    ) -> tuple[dict[str, Placed], dict[str, Protection]]:
        """Where each member goes, or else which pods were protected from it."""
        protected: dict[str, Protection] = {}
        barred = {*barred, *self._without_devices(pods.values())}
        remedies = self._scheduler.room.remedies(uid, self.snapshot.now)
        for remedy in (it for it in remedies if it.preempts or it is Remedy.END_BURST):
            found = await self.search(uid, remedy, pods, barred)
            if isinstance(found, Blocked):
                protected |= found.protected
            elif self.commit(found):
                return self._seats_of(found.plan), {}
        return {}, protected

    def _without_devices(self, pods: Iterable[ExplainedPod]) -> Iterator[str]:
        """Nobody is evicted for a claim, as in kube-scheduler."""
        for pod in {id(it): it for it in pods if it.spec.resource_claims}.values():
            for node, beside in self.neighbours.items():
                if self.claim_objection(pod, node, beside):
                    yield node

    def commit(self, found: Found) -> bool:
        """With no facts, since a node is closed only until the claimant is bound."""
        if isinstance(self._scheduler.room.commit(found.plan, self.snapshot.now), Stale):
            return False
        self._evictions_by_budget.update(found.budgets.values())
        return True

    def _seats_of(self, plan: Plan) -> dict[str, Placed]:
        victims = [self.pods[it.uid] for it in plan.victims if it.uid in self.pods]
        keys = tuple(sorted(it.metadata.key for it in victims))
        reasons = frozenset(it.reason for it in plan.victims)
        for victim in victims:
            self._vacate(victim)
        return {
            uid: Placed(uid, it.node, keys * (not index), waits=bool(plan.awaited), reasons=reasons)
            for index, (uid, it) in enumerate(plan.placements.items())
        }

    def release(self, uids: Iterable[str]) -> None:
        """Pods that are about to be tried are not kept out by the room that is kept for them."""
        for uid in uids:
            self._scheduler.give_up_room(uid)

    def add(self, pods: Iterable[ExplainedPod]) -> None:
        """Waiting pods that have come or changed since the snapshot."""
        for pod in pods:
            self.pods[pod.metadata.uid] = self.snapshot.pods[pod.metadata.uid] = pod

    def remove(self, *pods: ExplainedPod) -> None:
        """Take some of the cluster's pods away."""
        for pod in pods:
            self._scheduler.remove(pod.metadata.uid)
            self._vacate(pod)

    @contextmanager
    def what_if(self) -> Iterator[None]:
        """Whatever is added, placed or removed inside is undone."""
        saved = dict(self.pods), dict(self.neighbours), self.limits, self.partitions
        evictions, claimed = self._evictions_by_budget.copy(), self._claimed
        known = dict(self.snapshot.pods)
        try:
            with self._scheduler.what_if():
                yield
        finally:
            self.pods, self.neighbours, self.limits, self.partitions = saved
            self._evictions_by_budget, self._claimed = evictions, claimed
            self.snapshot.pods.clear()
            self.snapshot.pods.update(known)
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
                marks=marks_of(new.pod.metadata),
            )
            self._scheduler.filter(spec, some, self.snapshot.now, pick=True)
            if hold := self.snapshot.view.promise(uid):
                return Placed(uid, hold.node)
            self._scheduler.pod_gone(uid, self.snapshot.now)
        return None

    def _by_preference(self, pod: ExplainedPod, nodes: list[str]) -> list[list[str]]:
        """kube-scheduler weighs soft affinity and soft taints above packing."""
        rules = pod.node_rules
        if not self._scheduler.has_favourites(rules):
            return [nodes] if nodes else []
        tiers: dict[tuple[int, int], list[str]] = {}
        for name in nodes:
            tiers.setdefault(rules.preference(self._traits[name]), []).append(name)
        return [tiers[preference] for preference in sorted(tiers, reverse=True)]

    def _partition(self, new: Newcomer, nodes: Sequence[str], copies: int) -> Placed | None:
        if not isinstance(need := new.partitions, Waiting):
            return None
        spec = new.spec(next(self._uids))
        allowed = {
            it
            for it in self.partitions.sites.keys() & nodes
            if not self._scheduler.limit_on(spec, it)
        }

        def may_run(pod: ExplainedPod, node: str, others: Sequence[ExplainedPod]) -> bool:
            return node in allowed and not self.objection_beside(pod, node, others, is_partition)

        if not (self._planned.get(new) and self._planned[new][0] in allowed):
            self._planned = {new: self.partitions.plan(new.pod, need, copies, may_run)}
        if not self._planned[new]:
            return None
        node = self._planned[new].pop(0)
        self.partitions = self.partitions.with_pod(need, node)
        self._scheduler.charge_partitions(spec, node)
        return Placed(spec.uid, node, needs_cut=bool(self.objection(new.pod, node)))

    async def _evict_for(self, new: Newcomer, nodes: Sequence[str]) -> Placed | None:
        is_charged = new.demand.partitions and self._scheduler.team_of(new.spec(""))
        if not (new.demand.containers or is_charged):
            return None
        uid, scheduler = next(self._uids), self._scheduler
        scheduler.track(new.spec(uid), self.snapshot.now)
        scheduler.vouch(uid, nodes)
        barred = self.snapshot.nodes.keys() - nodes
        placed, new.protected = await self.evict_for(uid, {uid: new.pod}, barred)
        if uid not in placed:
            scheduler.pod_gone(uid, self.snapshot.now)
        return placed.get(uid)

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
        if limits := self.limits.get(pod.metadata.namespace):
            self.enforce(pod.metadata.namespace, limits.charged(pod, times))


def _learning(snapshot: Snapshot, pods: Iterable[ExplainedPod]) -> Steps[None]:
    for pod in pods:
        with suppress(RequestError):
            snapshot.scheduler.learn_from(demand_of(pod))
        yield
