"""The slices that anybody may take: those of idle pods, and those of opportunistic ones."""

from gpuslice.domain.marks import SYSTEM_CRITICAL
from gpuslice.scheduling.promise import Promise
from gpuslice.scheduling.state.measurements import Measurements
from gpuslice.scheduling.state.roster import Gang, Roster
from gpuslice.scheduling.teams.usage import Teams


class Offers:
    def __init__(self, teams: Teams, roster: Roster, measurements: Measurements) -> None:
        self._teams = teams
        self._roster = roster
        self._measurements = measurements
        self._by_namespace: dict[str, int] = {}
        # By node and UID: from when an idle pod whose owner has been warned may go.
        self.notices: dict[str, dict[str, float]] = {}
        self.needs_notice = True
        # The nodes on which such a pod may go now.
        self.idle_nodes: set[str] = set()
        # The UIDs of the opportunistic pods that are bound, and of those that wait.
        self.opportunists: set[str] = set()
        self.waiting_opportunists: set[str] = set()

    @property
    def any_idle(self) -> bool:
        return bool(self.idle_nodes) if self.needs_notice else self._measurements.any_quiet()

    def set_namespace(self, name: str, idle_timeout: int) -> None:
        self._by_namespace.pop(name, None)
        if idle_timeout:
            self._by_namespace[name] = idle_timeout

    def set_opportunist(self, uid: str, *, bound: bool) -> None:
        (self.opportunists.add if bound else self.opportunists.discard)(uid)

    def holders_in(self, gang: Gang) -> dict[str, Promise]:
        return {uid: it for uid, it in self._roster.placed(gang).items() if it.footprint.shares}

    def timeout_of(self, promise: Promise) -> int:
        """The shortest that applies, so that no pod can lengthen its team's. Zero for none."""
        teams = self._teams
        if teams.protects(promise) or promise.priority >= SYSTEM_CRITICAL:
            return 0
        line = team.line if (team := teams.of(promise)) else ()
        stated = promise.marks.idle_timeout, self._by_namespace.get(promise.namespace, 0)
        return min(filter(None, (*stated, *(it.quota.idle_timeout for it in line))), default=0)

    def idle_seconds(self, uid: str, promise: Promise, now: float) -> int:
        """Of a bound pod whose slices are on offer for it. Zero for any other."""
        use = self._measurements.on(promise.node).get(uid)
        if not (use and use.quiet_seconds and 0 < self.timeout_of(promise) <= use.quiet_seconds):
            return 0
        noticed = self.notices.get(promise.node, {}).get(uid)
        is_due = not self.needs_notice or (noticed is not None and noticed <= now)
        return use.quiet_seconds if is_due else 0
