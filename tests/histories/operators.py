"""Gangs whose roles have minimums, gangs that roll out, and gangs that their owners restart."""

from collections import Counter
from dataclasses import dataclass, field

from msgspec.structs import replace

from gpuslice.domain.gang import VOLCANO, PodGroup
from gpuslice.domain.gang_terms import Owner, Template
from gpuslice.domain.reasons import Reason
from gpuslice.scheduling.promise import State
from tests.histories.cluster import GRACE_SECONDS, Cluster
from tests.histories.referee import START_SECONDS, Referee
from tests.histories.tenants import Pod


@dataclass
class Operation:
    """What an operator knows of its workload."""

    # How many pods each role has, and its minimum.
    roles: Counter = field(default_factory=Counter)
    minimums: Counter = field(default_factory=Counter)
    revision: int = 0
    # While it restarts: the old pods, and how long it rests once they have gone.
    old: set = field(default_factory=set)
    rests: float = 0.0


def role_of(pod):
    return pod.spec.membership.task


def revisions_of(workload):
    return {it.spec.membership.unit.revision for it in workload.pods.values() if not it.ends_by}


class OperatedCluster(Cluster):
    def __init__(self, *args, **options):
        # Of each gang.
        self.operations = {}
        super().__init__(*args, **options)

    def start(self, workload):
        if workload.minimum:
            operation = self.operations[workload] = Operation()
            if workload.minimum > 1 and not workload.whole and self.rng.random() < 0.6:
                first = self.rng.randint(1, workload.minimum - 1)
                operation.minimums = Counter(prefill=first, decode=workload.minimum - first)
                spare = self.rng.choices(
                    ["prefill", "decode"], k=workload.replicas - workload.minimum
                )
                operation.roles = operation.minimums + Counter(spare)
            self._show_sources(self.scheduler, workload)
        super().start(workload)

    def configure(self, scheduler):
        super().configure(scheduler)
        for workload in self.operations:
            self._show_sources(scheduler, workload)

    def fail_over(self):
        super().fail_over()
        self.referee.failed_over()

    def scale(self, workload, replicas):
        self.referee.restarts.pop(workload, None)
        super().scale(workload, replicas)

    def delete(self, workload):
        super().delete(workload)
        self.operations.pop(workload, None)

    def churn(self):
        super().churn()
        whole = [it for it in self.operations if len(it.running) == len(it.pods) == it.replicas]
        if not whole or self.rng.random() > 0.3:
            return
        operation = self.operations[workload := self.rng.choice(whole)]
        if workload.kind == "ReplicaSet" and not operation.roles and self.rng.random() < 0.6:
            operation.revision += 1
            return
        operation.old, operation.rests = set(workload.pods), self.rng.choice([0, 10, 40])
        self.referee.restarting(workload)
        for pod in workload.running:
            self._terminate(pod)

    def _show_sources(self, scheduler, workload):
        member = workload.spec.membership
        if not workload.whole:
            owner = Owner(templates={"": Template(pods=workload.replicas)})
            scheduler.owner_changed(member.unit.owner, owner)
        if minimums := self.operations[workload].minimums:
            group = PodGroup(workload.minimum, roles=tuple(minimums.items()))
            scheduler.pod_group_changed(VOLCANO, member.gang, group)

    def _terminate(self, pod):
        pod.ends_by = int(self.now) + GRACE_SECONDS
        pod.gone_at = self.now + self.rng.uniform(0, GRACE_SECONDS)
        self._show(pod)

    def _top_up(self, workload):
        if (operation := self.operations.get(workload)) is None:
            super()._top_up(workload)
            return
        if operation.old and operation.old.isdisjoint(workload.pods):
            operation.old, workload.backs_off_until = set(), self.now + operation.rests
        if operation.old or (self.busy and self.now < workload.backs_off_until):
            return
        live = [it for it in workload.pods.values() if not it.ends_by]
        old = [it for it in live if it.spec.membership.unit.revision != str(operation.revision)]
        if old and len(live) > workload.replicas and all(it.node for it in live if it not in old):
            live.remove(going := min(old, key=lambda it: bool(it.node)))
            self._terminate(going) if going.node else self._remove(going)
            self.seen["rollouts"] += len(old) == 1
            old.remove(going)
        wanted = operation.roles or Counter({"": workload.replicas + bool(old)})
        for role in (wanted - Counter(map(role_of, live))).elements():
            self._make(workload, role, operation.revision)

    def _make(self, workload, role, revision):
        member, uid = workload.spec.membership, f"{workload.name}-{next(self._names)}"
        member = replace(member, unit=replace(member.unit, revision=str(revision)))
        if role:
            member = replace(member, minimum=0, api_group=VOLCANO, task=role, by_unit=False)
        spec = replace(workload.spec, uid=uid, name=uid, created=int(self.now), membership=member)
        self.pods[uid] = workload.pods[uid] = self._queue[uid] = pod = Pod(workload, spec)
        self.seen["pods"] += 1
        self._show(pod)


class OperatorsReferee(Referee):
    def __init__(self, cluster):
        super().__init__(cluster)
        # By workload: its old pods, for as long as nobody has had a right to their room.
        self.restarts = {}
        self._running = set()

    def restarting(self, workload):
        nominations = self.cluster.scheduler.view.promises(State.NOMINATED).values()
        reserved = {it.node for it in nominations if it.reserved}
        if reserved.isdisjoint(it.node for it in workload.running):
            self.restarts[workload] = workload.running
        self.claims = [it for it in self.claims if it.workload is not workload]

    def failed_over(self):
        """A leader that has only just started does not know whose the terminating pods were."""
        pods = self.cluster.pods
        self.restarts = {
            workload: old
            for workload, old in self.restarts.items()
            if not any(it.uid in pods for it in old)
        }

    def committed(self, plan, victims):
        super().committed(plan, victims)
        cluster, reasons = self.cluster, {it.uid: it.reason for it in plan.victims}
        for workload in {it.workload for it in victims} & cluster.operations.keys():
            if Reason.RELEASED in reasons.values():
                assert len(revisions_of(workload)) == 1, "it is rolling out"
            left = Counter(role_of(it) for it in workload.running if it not in victims)
            lost = {role_of(it) for it in victims if it.workload is workload}
            minimums = cluster.operations[workload].minimums
            assert not left or all(left[role] >= minimums[role] for role in lost)
            cluster.seen["roles shrunk"] += bool(left and minimums)
        claimant, taken = cluster.pods[plan.claimant.uid].workload, {*plan.displaced, *plan.awaited}
        for workload, old in list(self.restarts.items()):
            if claimant is not workload and any(it.uid in taken for it in old):
                is_rival = self.team(claimant) != self.team(workload)
                waited = not plan.remedy.preempts
                assert waited or is_rival or claimant.priority > workload.priority
                del self.restarts[workload]

    def after_step(self):
        super().after_step()
        cluster, before = self.cluster, self._running
        self._running = {it for it in cluster.operations if it.running}
        for workload in self._running - before:
            minimums = cluster.operations[workload].minimums
            assert Counter(map(role_of, workload.running)) >= minimums, workload
            cluster.seen["roles started"] += bool(minimums)
        for workload, old in list(self.restarts.items()):
            made = [it for it in workload.pods.values() if it not in old]
            if len(workload.running) >= workload.minimum:
                cluster.seen["restarts"] += 1
            elif workload in cluster.operations and workload.backs_off_until < cluster.now + 60:
                since = max((it.spec.created for it in made), default=cluster.now)
                assert cluster.now < since + START_SECONDS, workload
                continue
            del self.restarts[workload]
