"""Owners who resize their pods, records that are late or lost, and agents that confirm slowly."""

from gpuslice.domain.allocation import peak_shares
from gpuslice.domain.resize import Resize, Wish
from tests.histories.tenants import CARD_BYTES


class Resizing:
    def __init__(self, cluster, rng, chance):
        self._cluster, self._rng, self._chance = cluster, rng, chance

    def step(self):
        cluster, rng = self._cluster, self._rng
        if not self._chance:
            return
        running = [it for it in cluster.pods.values() if it.node and not it.ends_by]
        for pod in running:
            if pod.resize and pod.resize.pending and (rng.random() < 0.2 or not cluster.busy):
                cluster.seen["shrunk"] += pod.resize.confirmed().grants != pod.grants
                self._record(pod, pod.resize.confirmed())
        alone = [it for it in running if it.workload.percent <= 100 and not it.workload.minimum]
        alone = [it for it in alone if not it.workload.opportunistic]
        if cluster.busy and alone and rng.random() < self._chance:
            self._ask(rng.choice(alone), rng.choice([10, 25, 30, 50, 75]))

    def _ask(self, pod, percent):
        cluster, resizes = self._cluster, self._cluster.scheduler.resizes
        current = pod.resize or Resize(pod_uid=pod.uid, revision=0, grants=pod.grants)
        resize = current.granting(Wish(memory_bytes=percent * CARD_BYTES // 100, core=percent))
        if resizes.book(pod.uid, peak_shares(resize.grants)):
            cluster.seen["growths refused"] += 1
        elif self._rng.random() < 0.2:
            cluster.seen["resizes lost"] += 1
            resizes.settle(pod.uid, pod.footprint())
        else:
            cluster.seen["grown"] += percent > pod.percent
            self._record(pod, resize)
            cluster.referee.assert_within_limits(pod)

    def _record(self, pod, resize):
        pod.first_grants = pod.first_grants or pod.grants
        pod.resize, pod.grants = resize, resize.grants
        self._cluster.scheduler.resizes.settle(pod.uid, pod.footprint())
