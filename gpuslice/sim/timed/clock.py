"""When the scheduler next needs a tick, so that the time until then can be skipped.

The extender ticks several times a second, but a tick does something new only soon after a change,
or when a promise, a pod's patience or its protection runs out. The ticks that follow a change come
ever more rarely, so any other timer is late by at most the time for which nothing has happened.
"""

from heapq import heappop, heappush
from itertools import takewhile
from math import inf

from gpuslice.scheduling.patience import RESERVATION_SECONDS, RETRY_SECONDS
from gpuslice.scheduling.promise import State
from gpuslice.sim.timed.record import Story
from gpuslice.sim.timed.world import World

_EXPIRING = State.NOMINATED, State.HELD, State.VACATED
# After a change: once the core has seen it, when a first search is due, and when a second is.
_FIRST_TICKS = 1.0, 4.0, 1 + RETRY_SECONDS


class Clock:
    def __init__(self, world: World) -> None:
        patience = world.patience
        self._world = world
        self._of_a_pod = {patience.move_after, patience.reserve_after} - {0}
        if world.has_teams:
            self._of_a_pod |= {patience.rebalance_after, patience.spare_work_for} - {0}
        self._of_a_gang = {*self._of_a_pod, patience.release_after} - {0}
        overrides = (team.quota.min_runtime or 0 for team in world.scheduler.view.teams())
        self._min_runtimes = {patience.min_runtime, *overrides} - {0}
        # With no pod running and none to come, it is over after this long without a change.
        self._longest_quiet = 2 * RESERVATION_SECONDS + sum(self._of_a_gang)
        self._changes = 0
        self.changed_at = self._stirred_at = 0.0
        # A heap of the times at which a job's patience runs out.
        self._alarms: list[tuple[float, int, Story]] = []
        self._alarms_set = 0

    def next_tick(self, now: float) -> float:
        """To be asked once the world has settled at each instant."""
        controllers, view = self._world.controllers, self._world.scheduler.view
        if self._changes != controllers.changes:
            self._changes, self.changed_at, self._stirred_at = controllers.changes, now, now
            self._set_alarms(now)
        alarms = self._alarms
        while alarms and (alarms[0][0] <= now or alarms[0][2] not in controllers.waiting):
            if heappop(alarms)[2] in controllers.waiting:
                self._stirred_at = now
        if not controllers.waiting:
            return inf
        deadlines = [it.deadline for state in _EXPIRING for it in view.promises(state).values()]
        for seconds in self._min_runtimes:
            ends = [it.started + seconds for it in view.promises(State.BOUND).values()]
            self._stirred_at = max([self._stirred_at, *(at for at in ends if at <= now)])
            deadlines += ends
        due = min([at for at in deadlines if at > now], default=inf)
        return min(due, alarms[0][0] if alarms else inf, now + _pause(now - self._stirred_at))

    def has_stalled(self, now: float) -> bool:
        return now - self.changed_at > self._longest_quiet

    def _set_alarms(self, now: float) -> None:
        newest_first = reversed(self._world.controllers.waiting.items())
        for story, _ in takewhile(lambda each: each[1] == now, newest_first):
            for seconds in self._of_a_gang if len(story.job.pods) > 1 else self._of_a_pod:
                self._alarms_set += 1
                heappush(self._alarms, (now + seconds, self._alarms_set, story))


def _pause(quiet: float) -> float:
    return next((at - quiet for at in _FIRST_TICKS if at > quiet + 0.01), quiet)
