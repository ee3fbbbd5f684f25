"""A `Scheduler` among the parts of Kubernetes that it deals with, one instant at a time."""

from collections.abc import Sequence
from math import inf

from gpuslice.domain.team_quota import TeamQuota
from gpuslice.scheduling.actions import Action, Bind, Clear, Dismiss, Preempt, Release, Wake
from gpuslice.scheduling.placer import Placer
from gpuslice.scheduling.pods import UnboundPod
from gpuslice.scheduling.scheduler import Scheduler
from gpuslice.sim.fill.hosts import Hosts
from gpuslice.sim.timed.controllers import Controllers
from gpuslice.sim.timed.evictions import Cleared, Reason, clear, preempt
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
        self.record = Record()
        # A call takes no simulated time, so none need leave work for later.
        self.scheduler = Scheduler(placer, steps_per_call=inf, patience=scenario.patience)
        self.scheduler.quotas_changed(quotas)
        hosts = Hosts(nodes, self.scheduler)
        self._kube = KubeScheduler(self.scheduler, hosts, self._bound, self._propose_victims)
        self.controllers = Controllers(self.scheduler, hosts, self._kube, scenario, self.record)

    def settle(self, now: float) -> None:
        """Until nobody has anything more to do at this instant."""
        idle = 0
        while idle < _MAX_IDLE_ROUNDS:
            changes, actions = self.controllers.changes, self.scheduler.tick(now)
            for action in actions:
                self._carry_out(action, now)
            if not (self._kube.run(now) or actions) or not self.scheduler.pods:
                return
            idle = idle + 1 if changes == self.controllers.changes else 0

    def _carry_out(self, action: Action, now: float) -> None:
        match action:
            case Wake(pod, node):
                self._kube.wake(pod.uid, node)
            case Bind(pod) | Dismiss(pod):
                self._kube.bind_ended(pod.uid, now, bound=isinstance(action, Bind))
            case Preempt(pod, nodes) if self.scheduler.preemption.is_allowed(pod.uid):
                self._evict(pod, preempt(self.scheduler, pod, nodes, now), now)
            case Clear(pod):
                self._evict(pod, clear(self.scheduler, pod, now), now)
            case Release(pod, bound):
                still_there = filter(self.scheduler.gangs.roster.gang_of, bound)
                self._evict(pod, Cleared(dict.fromkeys(still_there, Reason.RELEASED)), now)

    def _bound(self, spec: UnboundPod, now: float) -> None:
        self.controllers.bound(spec, now)

    def _propose_victims(self, pod: UnboundPod, nodes: Sequence[str], now: float) -> None:
        """kube-scheduler brings up the nodes that lack CPU or RAM, which filter never sees."""
        scheduler, preemption = self.scheduler, self.scheduler.preemption
        if preemption.is_allowed(pod.uid) and scheduler.ledger.any_pod_below(pod.priority):
            nodes = [*preemption.take_crowded(pod.uid), *nodes]
            self._evict(pod, preempt(scheduler, pod, nodes, now), now)

    def _evict(self, pod: UnboundPod, cleared: Cleared, now: float) -> None:
        record, reasons = self.record, [*cleared.victims.values()]
        if moves := reasons.count(Reason.MOVED):
            self.controllers.story_of(pod.uid).moves += moves
        if record.measuring:
            record.evictions.update(reasons)
            record.moved_at += [now] * moves
            record.reservations += cleared.reserved
        self.controllers.evict(cleared.victims, now)
