"""Warn the owners of idle pods, and keep the replacements of those that went from coming back.

Such a replacement takes no room from anybody but opportunistic pods, which take none at all. So
each of these evictions starts a pod that its victim cannot displace, and they end.
"""

from heapq import heappop, heappush
from math import inf
from operator import eq

from msgspec.structs import replace

from gpuslice.domain.reasons import Reason
from gpuslice.scheduling.actions import MarkReplacement, WarnIdle
from gpuslice.scheduling.patience import REPLACEMENT_SECONDS
from gpuslice.scheduling.plan import Plan
from gpuslice.scheduling.pods import UnboundPod
from gpuslice.scheduling.promise import State
from gpuslice.scheduling.state.books import Books

# The owner is warned when a quarter of the timeout is left, or this long before it ends.
LONGEST_NOTICE_SECONDS = 900
# A pod that is overdue already, as under a new timeout or leader, has at least this notice.
LEAST_NOTICE_SECONDS = 60
# A Job's controller backs off for up to 10 minutes.
_JOB_SECONDS = 660.0
_MARK_AGAIN_SECONDS = 15.0


class Notices:
    def __init__(self, books: Books) -> None:
        self._books = books
        self._offers = books.offers
        # The nodes to look at now, and those to look at later.
        self._changed: set[str] = set()
        self._later: list[tuple[float, str]] = []

    def use_changed(self, node: str) -> None:
        self._changed.add(node)

    def tick(self, now: float, *, leading: bool) -> list[WarnIdle]:
        self._changed.update(self._books.measurements.expire(now))
        while self._later and self._later[0][0] <= now:
            self._changed.add(heappop(self._later)[1])
        if not (leading and self._changed):
            return []
        nodes, self._changed = sorted(self._changed), set()
        return [it for node in nodes for it in self._review(node, now)]

    def _review(self, node: str, now: float) -> list[WarnIdle]:
        offers, there = self._offers, self._books.ledger.promises_on(node)
        old, warnings = offers.notices.pop(node, {}), []
        offers.idle_nodes.discard(node)
        for uid, use in self._books.measurements.on(node).items():
            promise = there.get(uid) if use.quiet_seconds else None
            if not (promise and promise.state is State.BOUND) or promise.terminating:
                continue
            timeout = offers.timeout_of(promise)
            notice, left = min(timeout / 4, LONGEST_NOTICE_SECONDS), timeout - use.quiet_seconds
            if not timeout or left > notice:
                continue
            if uid not in old:
                old[uid] = now + min(notice, LEAST_NOTICE_SECONDS)
                heappush(self._later, (old[uid], node))
                in_seconds = max(left, round(old[uid] - now))
                warnings.append(WarnIdle(uid, promise, use.quiet_seconds, timeout, in_seconds))
            offers.notices.setdefault(node, {})[uid] = old[uid]
            if offers.idle_seconds(uid, promise, now):
                offers.idle_nodes.add(node)
        return warnings


class Replacements:
    """Each such eviction passes to its workload's next new pod, which is then annotated."""

    def __init__(self, books: Books) -> None:
        self._books = books
        # By the UID of a victim: its workload and gang, and until when a new pod of either is its
        # replacement. An operator may make a gang's Jobs anew too.
        self._unreplaced: dict[str, tuple[str, str, float]] = {}
        # By the UID of a replacement that does not show its annotation yet: when to write that.
        self._unmarked: dict[str, float] = {}

    def committed(self, plan: Plan) -> None:
        for victim in plan.victims:
            if victim.reason is Reason.IDLE and self._books.ledger.get(victim.uid):
                gang = self._books.roster.gang_of(victim.uid)
                name = gang.members[victim.uid].name if gang else ""
                self._unreplaced[victim.uid] = victim.promise.marks.workload, name, inf

    def pod_gone(self, uid: str, now: float) -> None:
        if uid in self._unreplaced:
            workload, gang, _ = self._unreplaced[uid]
            wait = _JOB_SECONDS if workload in self._books.replicas.jobs else REPLACEMENT_SECONDS
            self._unreplaced[uid] = workload, gang, now + wait

    def marked(self, spec: UnboundPod) -> UnboundPod:
        """As it will be once the annotation shows."""
        if not (self._unreplaced or self._unmarked):
            return spec
        # A pod with no controller is its own workload, and a person has made it again.
        is_owned = spec.marks.workload != f"{spec.namespace}/{spec.name}"
        known = self._books.pods.get(spec.uid)
        if is_owned and known is None and not self._books.ledger.get(spec.uid):
            ours = spec.marks.workload, spec.membership.name if spec.membership else None
            victims = (uid for uid, it in self._unreplaced.items() if any(map(eq, it, ours)))
            if self._unreplaced.pop(next(victims, ""), None):
                self._unmarked[spec.uid] = 0.0
        # kube-scheduler's calls may hand back what this has returned before.
        if spec.marks.replaces_idle and not (known and known.spec is spec):
            self._unmarked.pop(spec.uid, None)
        if spec.uid not in self._unmarked:
            return spec
        return replace(spec, marks=replace(spec.marks, replaces_idle=True))

    def tick(self, now: float, *, leading: bool) -> list[MarkReplacement]:
        ledger, pods, marks = self._books.ledger, self._books.pods, []
        for uid, (_, _, until) in list(self._unreplaced.items()):
            is_reprieved = until == inf and uid not in ledger.leaving
            if is_reprieved or until <= now:
                del self._unreplaced[uid]
        for uid, due in list(self._unmarked.items()):
            if uid not in pods:
                del self._unmarked[uid]
            elif leading and due <= now and not ledger.get(uid):
                self._unmarked[uid] = now + _MARK_AGAIN_SECONDS
                marks.append(MarkReplacement(pods[uid].spec))
        return marks
