"""Keep a workload that is evicted again and again for its excess from doing so in a fast loop.

Each such eviction passes to the workload's next new pod, which waits if the last was a replacement
too. The workload's other pods do not wait, and nor does one that asks for something else.
"""

from dataclasses import dataclass

from cachetools import LRUCache

from gpuslice.domain.demand import Demand
from gpuslice.scheduling.pods import UnboundPod
from gpuslice.scheduling.promise import Promise

FIRST_WAIT_SECONDS, LONGEST_WAIT_SECONDS = 60.0, 600.0
# A replacement that has run for this long before its eviction starts afresh.
FORGIVEN_SECONDS = 3_600.0
_WORKLOADS_REMEMBERED = 4_096


@dataclass(frozen=True)
class _Streak:
    """Of evictions, each of the pod that replaced the last."""

    # How long the next replacement waits.
    wait: float = 0.0
    until: float = 0.0
    demand: Demand | None = None


class Backoff:
    def __init__(self) -> None:
        # By workload, and the UID of an evicted pod that has no replacement yet.
        self._unreplaced: LRUCache[str, dict[str, _Streak]] = LRUCache(_WORKLOADS_REMEMBERED)
        # By the UID of a replacement.
        self._streaks: dict[str, _Streak] = {}
        self.waiting: dict[str, UnboundPod] = {}

    def evicting(self, uid: str, promise: Promise, now: float) -> None:
        streak, last = _Streak(), self._streaks.get(uid)
        if last and now < promise.started + FORGIVEN_SECONDS:
            wait = min(2 * last.wait or FIRST_WAIT_SECONDS, LONGEST_WAIT_SECONDS)
            streak = _Streak(wait, now + wait, last.demand)
        self._unreplaced.setdefault(promise.marks.workload, {})[uid] = streak

    def reprieved(self, uid: str, promise: Promise) -> None:
        self._unreplaced.get(promise.marks.workload, {}).pop(uid, None)

    def holds(self, pod: UnboundPod, now: float) -> bool:
        """Of a pod that the scheduler does not track yet."""
        unreplaced = self._unreplaced.get(pod.marks.workload)
        if unreplaced and pod.demand.containers and pod.uid not in self._streaks:
            _, last = unreplaced.popitem()
            last = last if last.demand == pod.demand else _Streak()
            self._streaks[pod.uid] = _Streak(last.wait, last.until, pod.demand)
        streak = self._streaks.get(pod.uid)
        if held := pod.uid in self.waiting or (streak is not None and now < streak.until):
            self.waiting[pod.uid] = pod
        return held

    def take_due(self, now: float) -> list[UnboundPod]:
        due = [uid for uid in self.waiting if self._streaks[uid].until <= now]
        return [self.waiting.pop(uid) for uid in due]

    def pod_gone(self, uid: str) -> None:
        self._streaks.pop(uid, None)
