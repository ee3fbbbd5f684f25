"""A `Scheduler` among the parts of Kubernetes that it deals with, one instant at a time."""

from collections.abc import Sequence
from math import inf

from gpuslice.domain.team_quota import TeamQuota
from gpuslice.scheduling.actions import Action, Announce, Bind, Dismiss, MakeRoom, Wake
from gpuslice.scheduling.placer import Placer
from gpuslice.scheduling.plan import Plan, Remedy
from gpuslice.scheduling.pods import UnboundPod
from gpuslice.scheduling.scheduler import Scheduler
from gpuslice.sim.fill.hosts import Hosts
from gpuslice.sim.timed.controllers import Controllers
from gpuslice.sim.timed.kube_scheduler import KubeScheduler
from gpuslice.sim.timed.record import Record
from gpuslice.sim.timed.scenario import Scenario
from gpuslice.sim.workload.trace import TraceNode

# After this many rounds that change no pod, time moves on, as it would by kube-scheduler's backoff.
_MAX_IDLE_ROUNDS = 100


class World:
    def __init__(
        self,
        nodes: Sequence[TraceNode],
        quotas: Sequence[TeamQuota],
        placer: Placer,
        scenario: Scenario,
    ) -> None:
        self.record, self.patience = Record(), scenario.patience
        # A call takes no simulated time, so none need leave work for later.
        self.scheduler = Scheduler(placer, steps_per_call=inf, patience=scenario.patience)
        self.scheduler.quotas_changed(quotas)
        self.has_teams = bool(quotas)
        hosts = Hosts(nodes, self.scheduler)
        self._kube = KubeScheduler(self.scheduler, hosts, self._bound)
        self.controllers = Controllers(self.scheduler, hosts, self._kube, scenario, self.record)

    def settle(self, now: float) -> None:
        """Until nobody has anything more to do at this instant."""
        idle, view = 0, self.scheduler.view
        while idle < _MAX_IDLE_ROUNDS:
            changes, actions = self.controllers.changes, self.scheduler.tick(now)
            for action in actions:
                self._carry_out(action, now)
            is_busy = self._kube.run(now) or actions or view.has_room_to_offer
            # It takes a tick to note what teams borrow from now on.
            if not (is_busy and (view.any_unbound or self.has_teams)):
                return
            idle = idle + 1 if changes == self.controllers.changes else 0

    def _carry_out(self, action: Action, now: float) -> None:
        match action:
            case Wake(pod, node):
                self._kube.wake(pod.uid, node)
            case Bind(pod) | Dismiss(pod):
                self._kube.bind_ended(pod.uid, now, bound=isinstance(action, Bind))
            case Announce(pod, site):
                self._kube.show_reservation(pod.uid, site, now)
            case MakeRoom(pod):
                if plan := self.scheduler.room.make(pod.uid, now):
                    self._evict(pod, plan, now)

    def _bound(self, spec: UnboundPod, now: float) -> None:
        self.controllers.bound(spec, now)

    def _evict(self, pod: UnboundPod, plan: Plan, now: float) -> None:
        record, moves = self.record, len(plan.destinations)
        self.controllers.story_of(pod.uid).moves += moves
        if record.measuring:
            record.evictions.update(victim.reason for victim in plan.victims)
            record.moved_at += [now] * moves
            record.reservations += plan.remedy is Remedy.RESERVE
        self.controllers.evict([victim.uid for victim in plan.victims], now)
