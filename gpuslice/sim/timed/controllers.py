"""The controllers and kubelets: they create a job's pods, replace the evicted, and end them."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from heapq import heappop, heappush
from itertools import count
from math import inf

from gpuslice.domain.gang import Membership
from gpuslice.domain.marks import Marks
from gpuslice.scheduling.pods import UnboundPod, replica_of
from gpuslice.scheduling.scheduler import Scheduler
from gpuslice.sim.fill.hosts import Hosts
from gpuslice.sim.timed.kube_scheduler import KubeScheduler
from gpuslice.sim.timed.record import Record, Story
from gpuslice.sim.timed.scenario import Scenario
from gpuslice.sim.workload.jobs import TimedPod

# Then its controller gives up, so that every run ends.
MAX_EVICTIONS = 1_000


@dataclass(eq=False, slots=True)
class _Controller:
    name: str
    story: Story
    # The seconds of work that are left, and those that a restart takes before it gets to them.
    left: float
    restart: float = 0.0
    # When it last began to wait or to run.
    since: float = 0.0
    pods: dict[str, tuple[TimedPod, UnboundPod]] = field(default_factory=dict)
    # The volume of each that is bound.
    bound: dict[str, float] = field(default_factory=dict)
    evictions: int = 0


class Controllers:
    def __init__(
        self,
        scheduler: Scheduler,
        hosts: Hosts,
        kube: KubeScheduler,
        scenario: Scenario,
        record: Record,
    ) -> None:
        # The volume of the jobs that run or wait, and of the pods that are bound.
        self.demand = self.allocated = 0.0
        # Grows whenever a pod comes, is bound or goes.
        self.changes = 0
        # In the order in which they began to wait, and since when.
        self.waiting: dict[Story, float] = {}
        self._scheduler = scheduler
        self._hosts = hosts
        self._kube = kube
        self._scenario = scenario
        self._record = record
        self._serials = count()
        self._of_pod: dict[str, _Controller] = {}
        # A heap. An entry stands only while the job has had that many evictions.
        self._ends: list[tuple[float, int, int, _Controller]] = []

    @property
    def next_end(self) -> float:
        while self._ends and self._ends[0][2] != self._ends[0][3].evictions:
            heappop(self._ends)
        return self._ends[0][0] if self._ends else inf

    def story_of(self, uid: str) -> Story:
        return self._of_pod[uid].story

    def create(self, story: Story, now: float) -> None:
        controller = _Controller(f"job-{next(self._serials)}", story, story.job.run_time, since=now)
        self.demand += story.job.volume
        self.waiting[story] = now
        for pod in story.job.pods:
            self._create_pod(controller, pod, now)

    def bound(self, spec: UnboundPod, now: float) -> None:
        controller = self._of_pod[spec.uid]
        story, request = controller.story, controller.pods[spec.uid][0].request
        self._show_bound(spec, now)
        controller.bound[spec.uid] = volume = self._hosts.volume(spec.uid, request)
        self.allocated += volume
        self.changes += 1
        if len(controller.bound) < len(story.job.pods):
            return
        story.waited += now - self.waiting.pop(story)
        story.ran, controller.since = True, now
        if controller.restart:
            self._record.losses.append((now, now + controller.restart, story.job.volume))
        end = now + controller.restart + controller.left
        heappush(self._ends, (end, next(self._serials), controller.evictions, controller))

    def finish_due(self, now: float) -> None:
        while self.next_end <= now:
            self._end(heappop(self._ends)[3], now)

    def delete_all(self, now: float) -> None:
        self._ends.clear()
        for controller in dict.fromkeys(self._of_pod.values()):
            self._end(controller, now)

    def evict(self, victims: Iterable[str], now: float) -> None:
        """They go at once, and are replaced at once."""
        by_controller: dict[_Controller, list[str]] = {}
        for uid in victims:
            self._show_bound(self._of_pod[uid].pods[uid][1], now, terminating=True)
            by_controller.setdefault(self._of_pod[uid], []).append(uid)
        for controller, uids in by_controller.items():
            pods = [controller.pods[uid][0] for uid in uids]
            self._interrupt(controller, pods, now)
            for uid in uids:
                self._delete_pod(controller, uid, now)
            if controller.evictions == MAX_EVICTIONS:
                controller.story.ran = False
                self._end(controller, now)
                continue
            for pod in pods:
                self._create_pod(controller, pod, now)

    def _interrupt(self, controller: _Controller, evicted: Iterable[TimedPod], now: float) -> None:
        controller.evictions += 1
        story, cost, record = controller.story, self._scenario.move_cost, self._record
        if story in self.waiting:
            return
        self.waiting[story] = now
        restarted = controller.since + controller.restart
        # The part of a restart that did not come to pass was no loss.
        unspent = max(restarted - now, 0.0)
        if unspent:
            record.losses.append((now, restarted, -story.job.volume))
        if cost is not None and all(map(self._is_movable, evicted)):
            controller.left -= max(now - restarted, 0.0)
            controller.restart = lost = float(cost)
        else:
            lost = story.job.run_time - controller.left + max(now - restarted, 0.0)
            controller.left, controller.restart = story.job.run_time, 0.0
            record.losses.append((now - lost, now, story.job.volume))
        record.lost_work += (lost - unspent) * story.job.volume * record.measuring

    def _end(self, controller: _Controller, now: float) -> None:
        scheduler, pods = self._scheduler, dict(controller.pods)
        # Else the room of the first member to go would be kept for a replacement.
        for uid, (_, spec) in pods.items():
            scheduler.member_succeeded(uid, spec.membership)
        for uid in pods:
            self._delete_pod(controller, uid, now)
        for uid in pods:
            scheduler.member_succeeded(uid, None)
        self.demand -= controller.story.job.volume
        self.waiting.pop(controller.story, None)

    def _is_movable(self, pod: TimedPod) -> bool:
        return self._scenario.movable if pod.movable is None else pod.movable

    def _create_pod(self, controller: _Controller, pod: TimedPod, now: float) -> None:
        uid, name = f"pod-{next(self._serials):08}", controller.name
        size = len(controller.story.job.pods)
        membership = Membership(name=f"{pod.team}/{name}", minimum=size, controller=name)
        spec = UnboundPod(
            uid=uid,
            name=uid,
            namespace=pod.team,
            demand=pod.request.demand,
            rules=pod.request.rules,
            priority=pod.priority,
            may_preempt=pod.may_preempt,
            created=int(now),
            membership=membership if size > 1 else None,
            controller=name,
            marks=Marks(workload=name),
            movable=self._is_movable(pod),
        )
        controller.pods[uid], self._of_pod[uid] = (pod, spec), controller
        self.changes += 1
        self._kube.create(spec, pod.request, now)

    def _delete_pod(self, controller: _Controller, uid: str, now: float) -> None:
        del controller.pods[uid], self._of_pod[uid]
        self.allocated -= controller.bound.pop(uid, 0.0)
        self.changes += 1
        self._kube.delete(uid, now)

    def _show_bound(self, spec: UnboundPod, now: float, *, terminating: bool = False) -> None:
        promise = self._scheduler.view.promise(spec.uid)
        assert promise
        self._scheduler.pod_bound(
            spec.uid,
            promise.footprint,
            priority=spec.priority,
            ends_by=now if terminating else None,
            namespace=spec.namespace,
            created=spec.created,
            marks=spec.marks,
            membership=spec.membership,
            replica=replica_of(spec),
            now=now,
        )
