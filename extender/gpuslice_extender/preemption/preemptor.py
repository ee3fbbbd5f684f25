"""The two ways into preemption.

When a node's totals are short, kube-scheduler proposes victims and we revise them. When the totals
suffice but no card has room, it proposes nothing, so we evict through the Eviction API ourselves.
"""

import asyncio
import time
from collections.abc import Callable, Collection, Mapping, Sequence

from gpuslice.kube.api import Api, ApiError, KubeError
from gpuslice.kube.events import EventRecorder
from gpuslice.kube.evictions import evict
from gpuslice.kube.feed import unbound_pod
from gpuslice.kube.full_pod import find_pod
from gpuslice.kube.objects import Metadata
from gpuslice.kube.resources import is_name
from gpuslice.scheduling.pods import UnboundPod
from gpuslice.scheduling.scheduler import Scheduler
from gpuslice_extender import metrics
from gpuslice_extender.preemption.planner import Planner, PreemptionPlan
from gpuslice_extender.wire import SMALLEST_SAMPLE, MetaPod, MetaVictims, PreemptResult


class Preemptor:
    def __init__(
        self,
        api: Api,
        scheduler: Scheduler,
        events: EventRecorder,
        why_closed: Callable[[], str | None],
    ) -> None:
        self._api = api
        self._scheduler = scheduler
        self._preemption = scheduler.preemption
        self._events = events
        self._why_closed = why_closed
        self._planner = Planner(api, scheduler)
        # One plan at a time, so that two urgent pods never count on the same victim.
        self._planning = asyncio.Lock()
        # Ours queue here, so that kube-scheduler never waits for more than one of them.
        self._own_turn = asyncio.Lock()

    async def evict_for(self, pod: UnboundPod, crowded: Sequence[str]) -> None:
        async with self._own_turn:
            await self._make_room(pod, crowded, {})

    async def revise(self, pod: UnboundPod, proposals: dict[str, MetaVictims]) -> PreemptResult:
        if not pod.demand.containers:
            return PreemptResult({} if pod.request_error else proposals)
        proposed = {
            node: {victim.uid for victim in victims.pods or ()}
            for node, victims in proposals.items()
            if is_name(node)
        }
        self._scheduler.track(pod, time.monotonic())
        # One node only: then we know which slice to keep before any victim has gone.
        plan = await self._make_room(pod, self._preemption.take_crowded(pod.uid), proposed)
        if plan is None or plan.node not in proposed or not plan.victims:
            return PreemptResult({})
        return PreemptResult({plan.node: MetaVictims([MetaPod(each.uid) for each in plan.victims])})

    async def _make_room(
        self, pod: UnboundPod, crowded: Sequence[str], proposed: Mapping[str, Collection[str]]
    ) -> PreemptionPlan | None:
        """Nominate the best node, and evict there unless kube-scheduler is about to."""
        about = Metadata(name=pod.name, namespace=pod.namespace, uid=pod.uid)
        async with self._planning:
            if not self._preemption.is_allowed(pod.uid):
                return None
            try:
                plan = await self._nominate(pod, {**dict.fromkeys(crowded, ()), **proposed})
                if plan and plan.victims:
                    if plan.node not in proposed:
                        await self._evict(plan)
                    self._announce(about, plan)
            except KubeError as error:
                self._preemption.failed(pod.uid)
                self._events.warn("Pod", about, "PreemptionFailed", str(error))
                return None
        return plan

    async def _nominate(
        self, asked: UnboundPod, nodes: Mapping[str, Collection[str]]
    ) -> PreemptionPlan | None:
        # Only a pod that really waits may cost another its life, so take no caller's word for it.
        pod = await find_pod(self._api, asked.namespace, asked.name, asked.uid)
        if pod is None or pod.spec.node_name or pod.finished or pod.metadata.deletion_timestamp:
            return None
        pending = self._scheduler.track(unbound_pod(pod), time.monotonic())
        if not (pending.demand.containers and self._preemption.is_allowed(asked.uid)):
            return None
        plan = await self._planner.plan(pending, pod, nodes)
        if plan is None:
            samples = len(self._scheduler.nodes) // max(len(nodes), SMALLEST_SAMPLE)
            self._preemption.found_nobody(pending, samples + 1, time.monotonic())
            return None
        in_time = self._preemption.nominate(pending, plan.node, plan.eviction, time.monotonic())
        return plan if in_time else None

    async def _evict(self, plan: PreemptionPlan) -> None:
        # Rehearse first: evicting some victims and failing on the rest would help nobody.
        for rehearsal in (True, False):
            for victim in plan.victims:
                if reason := self._why_closed():
                    raise KubeError(reason)
                try:
                    await evict(self._api, victim, dry_run=rehearsal)
                except ApiError as error:
                    if error.status not in (404, 409):  # Gone by itself.
                        raise

    def _announce(self, pod: Metadata, plan: PreemptionPlan) -> None:
        metrics.PREEMPTED_PODS.inc(len(plan.victims))
        # By UID, as kube-scheduler does: the two may belong to teams that cannot see each other.
        for victim in plan.victims:
            message = f"evicted to make GPU room for pod {pod.uid} of higher priority"
            self._events.note("Pod", victim, "Preempted", message)
        message = f"evicting {len(plan.victims)} pod(s) of lower priority on {plan.node}"
        self._events.note("Pod", pod, "Preempting", message)
