"""Pods that use more memory than they were granted, and agents that report it or stall."""

from math import inf

from msgspec.structs import replace

from gpuslice.domain.allocation import peak_shares
from gpuslice.domain.inventory import LASTING_STEP_SECONDS, Excess, Inventory, Lasting
from gpuslice.domain.quantity import GI

GRACE_SECONDS = 6
# The peak that is held back is higher than the use, and outlasts it.
ROUNDING, FALL_SECONDS = GI, 20


class Greed:
    def __init__(self, cluster, rng, chance):
        self._cluster, self._rng, self._chance = cluster, rng, chance
        self.strict = {node for node in cluster.gpus if rng.random() < 0.2 and chance}
        # By node: what its Device shows, and when its agent last wrote it.
        self.devices = {node: self._measure(node, []) for node in cluster.gpus}
        self.measured_at = dict.fromkeys(cluster.gpus, cluster.now)
        self._stalled_until = dict.fromkeys(cluster.gpus, 0.0)

    def tempt(self, workload):
        if workload.percent < 100 and self._rng.random() < self._chance:
            workload.excess = self._rng.choice([1, 6, 20, 30]) * GI
            workload.excess_seconds = self._rng.choice([GRACE_SECONDS - 1, 25, inf, inf, inf])
            workload.bursts = self._rng.random() < 0.5
            workload.__post_init__()

    def seconds_over(self, pod):
        """None if it is within its grant."""
        cluster, workload = self._cluster, pod.workload
        age = cluster.now - pod.started
        is_over = cluster.busy and pod.node and workload.excess and age < workload.excess_seconds
        return age if is_over else None

    def has_stayed_over(self, pod):
        return (self.seconds_over(pod) or 0) >= GRACE_SECONDS

    def step(self):
        cluster = self._cluster
        greedy = [it for it in cluster.pods.values() if it.node and it.workload.excess]
        for node in cluster.gpus if self._chance else ():
            if self._rng.random() < 0.01:
                self._stalled_until[node] = cluster.now + 60
            if cluster.busy and cluster.now < self._stalled_until[node]:
                continue
            old, new = self.devices[node], self._measure(node, greedy)
            self.devices[node], self.measured_at[node] = new, cluster.now
            if new.pods_over_grant - old.pods_over_grant:
                cluster.referee.lost_memory(node)
            cluster.scheduler.device_changed(node, new)

    def _measure(self, node, greedy):
        gpus = []
        for gpu in self._cluster.gpus[node]:
            there = (it for it in greedy if gpu.uuid in peak_shares(it.grants))
            over = tuple(filter(None, (self._excess(it, gpu.uuid) for it in there)))
            held_back = sum(it.excess_bytes for it in over)
            gpus.append(replace(gpu, unmanaged_bytes=held_back, over_grant=over))
        strict = node in self.strict
        return Inventory(gpus=tuple(gpus), served_by_agent=False, evict_over_grant=strict)

    def _excess(self, pod, card):
        workload, age = pod.workload, self._cluster.now - pod.started
        if age >= workload.excess_seconds + FALL_SECONDS or not self._cluster.busy:
            return None
        granted = peak_shares(pod.grants)[card].memory_bytes
        seconds = int(age) // LASTING_STEP_SECONDS * LASTING_STEP_SECONDS
        lasting = Lasting(seconds=seconds, pod_bytes=granted + workload.excess)
        return Excess(
            pod_uid=pod.uid,
            namespace=workload.namespace,
            pod=pod.uid,
            container="main",
            granted_bytes=granted,
            excess_bytes=workload.excess + ROUNDING,
            lasting=lasting if self.has_stayed_over(pod) else None,
            limit_bytes=(granted + workload.excess)
            * (workload.bursts and self.has_stayed_over(pod)),
        )
