"""How long the pods that have lately started had waited, by their size."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime
from heapq import nlargest

from gpuslice.domain.duration import DAY
from gpuslice.domain.quantity import GI, readable_bytes
from gpuslice.domain.request import RequestError
from gpuslice.kube.objects import Pod
from gpuslice.kube.pods import demand_of
from gpuslice.reports.base import Report, counted

WINDOW_SECONDS = DAY
# Fewer are no history, and would tell of single pods.
FEWEST = 5
# The latest so many of each size.
MOST = 500


class RecentWait(Report, kw_only=True):
    size: str
    pods: int
    median_seconds: int
    # Nine in ten waited no longer.
    p90_seconds: int


def size_of(pod: Pod) -> str:
    """Its class of size, in words. Empty for a pod with no slice."""
    try:
        requests = [it.request for it in demand_of(pod).containers]
    except RequestError:
        return ""
    if not requests:
        return ""
    most = max(requests, key=lambda it: (it.count, it.memory_ratio, it.memory_bytes))
    if most.count > 1 or most.memory_ratio == 100:
        return counted(most.count, "card")
    if most.memory_bytes:
        gibibytes = 1 << max(2, (-(-most.memory_bytes // GI) - 1).bit_length())
        least = f"over {readable_bytes(gibibytes * GI // 2)} and " * (gibibytes > 4)
        return f"{least}up to {readable_bytes(gibibytes * GI)}"
    part = max(most.core, most.memory_ratio)
    if part <= 25:
        return "up to 25% of a card"
    return "26% to 50% of a card" if part <= 50 else "over 50% of a card"


class Waits:
    def __init__(self, pods: Iterable[Pod] = ()) -> None:
        # By size and UID: when it was bound, and how long it had waited.
        self._starts = defaultdict[str, dict[str, tuple[float, float]]](dict)
        for pod in pods:
            self.note(pod)

    def note(self, pod: Pod) -> None:
        """It is remembered after it has gone."""
        conditions = pod.status.conditions if pod.spec.node_name else ()
        times = (it.last_transition_time for it in conditions if it.type == "PodScheduled")
        if (bound := next(times, None)) and (size := size_of(pod)):
            with suppress(ValueError):
                at = datetime.fromisoformat(bound).timestamp()
                made = datetime.fromisoformat(pod.metadata.creation_timestamp or "").timestamp()
                self._starts[size].setdefault(pod.metadata.uid, (at, max(0, at - made)))

    def recent(self, now: float) -> list[RecentWait]:
        """It forgets the rest."""
        found = []
        for size, starts in sorted(self._starts.items()):
            lately = (it for it in starts.items() if it[1][0] > now - WINDOW_SECONDS)
            self._starts[size] = kept = dict(nlargest(MOST, lately, key=lambda it: it[1]))
            if (count := len(kept)) >= FEWEST:
                waits = sorted(int(seconds) for _, seconds in kept.values())
                median, p90 = waits[count // 2], waits[-(-9 * count // 10) - 1]
                found.append(
                    RecentWait(size=size, pods=count, median_seconds=median, p90_seconds=p90)
                )
        return found
