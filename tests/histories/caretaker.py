"""Gangs with levels of topology, gangs that lack a volume, and a person who moves gangs whole."""

from msgspec.structs import replace

from gpuslice.domain.gang_topology import Levels
from gpuslice.domain.reasons import Reason
from gpuslice.domain.site import Site, site_of
from gpuslice.domain.steps import finish
from gpuslice.scheduling import actions
from gpuslice.scheduling.plan import Facts
from gpuslice.scheduling.pods import MoveRequest, replica_of
from gpuslice.scheduling.room.consolidation import consolidate, evacuate
from tests.histories.cluster import Cluster
from tests.histories.referee import START_SECONDS, Claim, Referee
from tests.histories.tenants import MOVABLE_NAMESPACES

LEVELS = [Levels(), Levels(("rack",)), Levels(("rack", "name")), Levels(("name",), "rack")]


class TendedCluster(Cluster):
    def __init__(self, *args, **options):
        # By UID: where each pod was asked to go.
        self.requests = {}
        super().__init__(*args, **options)

    def new_workload(self):
        workload = super().new_workload()
        if membership := workload.spec.membership:
            claims = ("missing",) * (self.rng.random() < 0.15)
            membership = replace(membership, levels=self.rng.choice(LEVELS))
            workload.spec = replace(workload.spec, membership=membership, volume_claims=claims)
        return workload

    def churn(self):
        super().churn()
        self.requests = {uid: it for uid, it in self.requests.items() if uid in self.pods}
        if self.rng.random() < 0.3 and not self.requests:
            for uid, kept in self._plan().items():
                self.requests[uid] = MoveRequest(uid, site_of(kept.footprint))
                self._show(self.pods[uid])

    def _plan(self):
        """That of `defrag`, or of `drain` for the gangs on a node."""
        fork, node = self.scheduler._books.fork(), self.rng.choice(list(self.gpus))
        fork.replicas.gangs_may_move = True
        if self.rng.random() < 0.2:
            return finish(consolidate(fork, 32, self._budgets(), self.now))
        there = (it for it in self.pods.values() if it.node == node and not it.ends_by)
        uids = [it.uid for it in there if it.workload.minimum]
        return finish(evacuate(fork, Site(node), uids, self.now))

    def _show(self, pod):
        super()._show(pod)
        if pod.uid in self.requests and not pod.ends_by:
            replica = replace(replica_of(pod.spec), request=self.requests[pod.uid])
            self.scheduler._replicas.set_bound(pod.uid, replica)

    def _attempt(self, pod):
        if not pod.spec.volume_claims:
            super()._attempt(pod)
        elif pod.uid in self.pods:
            self.seen["missing volumes"] += 1
            self.scheduler.pod_pending(pod.spec, False, self.now)

    def _facts(self, uid):
        facts, pod = super()._facts(uid), self.pods.get(uid)
        lacks_volume = pod and pod.spec.volume_claims
        return replace(facts, barred=frozenset(self.gpus)) if lacks_volume else facts

    def _carry_out(self, action):
        match action:
            case actions.Evict(plan):
                if not self.busy or not self._commit(plan, Facts()):
                    self._withdraw(plan.requests)
            case actions.RefuseMove(uid):
                self._withdraw([uid])
            case _:
                super()._carry_out(action)

    def _withdraw(self, uids):
        for uid in uids:
            if self.requests.pop(uid, None) and uid in self.pods:
                self._show(self.pods[uid])


class CaretakersReferee(Referee):
    def __init__(self, cluster):
        super().__init__(cluster)
        # By gang: the room that was kept for it.
        self._moves = {}

    def committed(self, plan, victims):
        cluster = self.cluster
        for pod in victims:
            self._moves.pop(pod.workload, None)
        if not plan.requests:
            super().committed(plan, victims)
            return
        workload = victims[0].workload
        serves = workload.kind != "Job" and workload.namespace in MOVABLE_NAMESPACES
        assert (workload.movable or serves) and not workload.pinned
        assert not any(map(self.is_protected, victims))
        self.last_eviction[Reason.MOVED] = cluster.now
        self.claims = [it for it in self.claims if it.workload is not workload]
        if workload.minimum:
            assert {it.uid for it in victims} == {it.uid for it in workload.running}
            nodes = {it.node for it in plan.destinations.values()}
            self._moves[workload] = Claim(workload, [], nodes, victims, cluster.now)

    def bound(self, pod):
        super().bound(pod)
        workload, labels = pod.workload, self.cluster.labels
        membership = workload.spec.membership
        if membership and (workload.one_rack or membership.levels.set_key):
            assert len({labels(it.node)["rack"] for it in workload.running}) == 1
        if move := self._moves.pop(workload, None):
            assert pod.node in move.nodes
            self.cluster.seen["gangs moved"] += 1

    def lost_memory(self, node):
        super().lost_memory(node)
        self._moves = {key: it for key, it in self._moves.items() if node not in it.nodes}

    def after_step(self):
        """A moved gang runs again once its old pods have gone, and its new ones exist."""
        super().after_step()
        cluster = self.cluster
        for workload, move in list(self._moves.items()):
            held_up = workload.backs_off_until > move.since or workload.excess
            if held_up or workload.name not in cluster.workloads or cluster.now > move.since + 60:
                del self._moves[workload]
            elif not any(it.uid in cluster.pods for it in move.waits_for):
                gone_at = max(move.since, *(it.gone_at for it in move.waits_for))
                assert cluster.now < gone_at + START_SECONDS, workload
