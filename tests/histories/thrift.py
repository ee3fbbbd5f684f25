"""Pods that fall idle or live on spare compute, and agents that report their use or stall.

It also judges what is done about them, from the pods alone.
"""

from math import inf

from msgspec.structs import replace

from gpuslice.domain.allocation import peak_shares
from gpuslice.domain.marks import SYSTEM_CRITICAL
from gpuslice.domain.measured_use import PodUse, UseRecord
from gpuslice.domain.reasons import Reason

PERIOD_SECONDS, STALE_SECONDS = 4, 34
TIMEOUT_SECONDS = 12
REASONS = Reason.IDLE, Reason.DISPLACED, Reason.YIELDED


class Thrift:
    def __init__(self, cluster, rng, chance):
        self._cluster, self._rng, self._chance = cluster, rng, chance
        # By node.
        self.records, self._stalled_until = {}, dict.fromkeys(cluster.gpus, 0.0)
        # The pods whose owners have been warned since they last worked, and those once starved.
        self._warned, self._starved = set(), set()

    def tempt(self, workload):
        rng = self._rng
        if rng.random() >= self._chance:
            return
        workload.core = rng.choice([5, 20, workload.percent])
        if rng.random() < 0.5 and workload.percent <= 50 and not workload.minimum:
            workload.opportunistic, workload.protected, workload.core = (
                True,
                False,
                rng.choice([20, 90]),
            )
        else:
            workload.idle_timeout, workload.works_for = TIMEOUT_SECONDS, rng.choice([0, 0, 10, inf])
        workload.__post_init__()

    def step(self):
        cluster = self._cluster
        for node in cluster.gpus if self._chance else ():
            if self._rng.random() < 0.01:
                self._stalled_until[node] = cluster.now + 60
            if cluster.busy and cluster.now < self._stalled_until[node]:
                continue
            there = [it for it in cluster.pods.values() if it.node == node]
            if there and cluster.busy and self._rng.random() < 0.1:
                self._rng.choice(there).worked_at = cluster.now
            pods = {it.uid: self._use(it) for it in there if cluster.now >= it.started + 2}
            self._warned -= {it for it in there if not pods.get(it.uid, PodUse()).quiet_seconds}
            self.records[node] = UseRecord(
                version=1, time=int(cluster.now), period_seconds=PERIOD_SECONDS, pods=pods
            )
            cluster.scheduler.use_measured(node, self.records[node], cluster.now)

    def show(self, scheduler):
        for node, record in self.records.items():
            scheduler.use_measured(node, record, self._cluster.now)

    def warned(self, uid):
        self._warned.add(self._cluster.pods[uid])

    def bound(self, pod):
        """An opportunistic pod starts only beside owners that are known to leave it its compute."""
        if pod.workload.opportunistic:
            self._cluster.seen["opportunistic starts"] += 1
            uses = ((it, self._known(it)) for it in self._owners_beside(pod))
            # A resize may have changed the grant since the workload asked for it.
            (card,) = peak_shares(pod.grants)
            load = sum((use or peak_shares(it.grants)[card]).core for it, use in uses)
            assert load + pod.spec.marks.spare_core <= 100

    def judge(self, claimant, pod, reason, plan):
        cluster, workload, use = self._cluster, pod.workload, self._known(pod)
        if reason is Reason.IDLE:
            assert use.quiet_seconds >= workload.idle_timeout > 0 and pod in self._warned
            assert not claimant.spec.marks.goes_last and workload.priority < SYSTEM_CRITICAL
            cluster.seen["idle gang members"] += bool(workload.minimum)
        elif reason is Reason.DISPLACED:
            assert workload.opportunistic and not claimant.workload.opportunistic
        else:
            assert workload.opportunistic and use.yields_to == plan.neighbour.uid
            assert cluster.pods[use.yields_to] in self._owners_beside(pod)

    def annotate(self, pod):
        self._cluster.seen["idle replacements"] += 1
        assert pod.workload.idle_timeout
        pod.edit(marks=replace(pod.spec.marks, replaces_idle=True))

    def _known(self, pod):
        record = self.records.get(pod.node)
        is_current = record and self._cluster.now < record.time + STALE_SECONDS
        return record.pods.get(pod.uid) if is_current else None

    def _beside(self, pod):
        cards, pods = peak_shares(pod.grants).keys(), self._cluster.pods.values()
        return [it for it in pods if it.node == pod.node and cards & peak_shares(it.grants).keys()]

    def _owners_beside(self, pod):
        return [it for it in self._beside(pod) if not it.workload.opportunistic]

    def _quiet(self, pod):
        since = max(pod.started + pod.workload.works_for, pod.worked_at)
        return max(self._cluster.now - since, 0)

    def _core(self, pod):
        return 0 if self._quiet(pod) else min(pod.workload.core or pod.workload.percent, 100)

    def _use(self, pod):
        use = PodUse(core=self._core(pod), quiet_seconds=int(self._quiet(pod)))
        if not pod.workload.opportunistic:
            return replace(use, starved=pod in self._starved and bool(use.core))
        working = [it for it in self._owners_beside(pod) if self._core(it) and not it.ends_by]
        if working and sum(self._core(it) for it in self._beside(pod) if not it.ends_by) > 100:
            self._starved.add(working[0])
            return replace(use, yields_to=working[0].uid)
        return use
