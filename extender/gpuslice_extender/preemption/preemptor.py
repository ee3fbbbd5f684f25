"""The two ways into preemption.

When a node's totals are short, kube-scheduler proposes victims and we revise them. When the totals
suffice but no card has room, it proposes nothing, and we begin by ourselves.

Either way we evict through the Eviction API, which takes each victim off its budget at once.
kube-scheduler only deletes, so a budget would allow victim after victim until its controller woke.
"""

import asyncio
import time
from collections.abc import Callable, Collection, Mapping, Sequence

from gpuslice.domain.text import is_name
from gpuslice.kube.api import Api, KubeError
from gpuslice.kube.events import EventRecorder
from gpuslice.kube.feed import metadata_of, unbound_pod
from gpuslice.kube.full_pod import find_pod
from gpuslice.kube.objects import Metadata
from gpuslice.scheduling.pods import UnboundPod
from gpuslice.scheduling.scheduler import Scheduler
from gpuslice.scheduling.state.nodes import SMALLEST_SAMPLE
from gpuslice_extender import metrics
from gpuslice_extender.preemption.clearer import Clearer
from gpuslice_extender.preemption.evictor import Evictor
from gpuslice_extender.preemption.planner import Planner, PreemptionPlan
from gpuslice_extender.wire import MetaPod, MetaVictims, PreemptResult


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
        self._evictor = Evictor(api, why_closed)
        self._planner = Planner(api, scheduler)
        # One plan at a time, so that two urgent pods never count on the same victim.
        self._planning = asyncio.Lock()
        # Ours queue here, so that kube-scheduler never waits for more than one of them.
        self._own_turn = asyncio.Lock()
        self.clearer = Clearer(api, scheduler, events, self._evictor, self._planning)

    async def evict_for(self, pod: UnboundPod, crowded: Sequence[str]) -> None:
        async with self._own_turn:
            await self._make_room(pod, crowded, {})

    async def revise(self, pod: UnboundPod, proposals: dict[str, MetaVictims]) -> PreemptResult:
        if pod.request_error or pod.membership:  # A gang evicts for all its members at once.
            return PreemptResult({})
        if not pod.demand.containers:
            return PreemptResult(await self.clearer.revise(pod, proposals))
        proposed = {
            node: {victim.uid for victim in victims.pods or ()}
            for node, victims in proposals.items()
            if is_name(node)
        }
        self._scheduler.track(pod, time.monotonic())
        # One node only: then we know which slice to keep before any victim has gone.
        node, evicted = await self._make_room(pod, self._preemption.take_crowded(pod.uid), proposed)
        if node not in proposed or not evicted:
            return PreemptResult({})
        # Told of them, kube-scheduler nominates the node, and keeps its CPU and RAM for the pod.
        return PreemptResult({node: MetaVictims([MetaPod(each.uid) for each in evicted])})

    async def _make_room(
        self, pod: UnboundPod, crowded: Sequence[str], proposed: Mapping[str, Collection[str]]
    ) -> tuple[str, list[Metadata]]:
        """Nominate the best node and evict there. Returns it, and the pods that were evicted."""
        about = metadata_of(pod)
        async with self._planning:
            if not self._preemption.is_allowed(pod.uid, proposed):
                return "", []
            plan = None
            try:
                plan = await self._nominate(pod, crowded, proposed)
                return (plan.node, await self._evict(about, plan)) if plan else ("", [])
            except KubeError as error:
                if plan:
                    self._preemption.failed(pod.uid)
                self._preemption.retry_later(pod.uid, time.monotonic())
                self._events.warn("Pod", about, "PreemptionFailed", str(error))
                return "", []

    async def _nominate(
        self, asked: UnboundPod, crowded: Sequence[str], proposed: Mapping[str, Collection[str]]
    ) -> PreemptionPlan | None:
        # Only a pod that really waits may cost another its life, so take no caller's word for it.
        pod = await find_pod(self._api, asked.namespace, asked.name, asked.uid)
        if pod is None or pod.spec.node_name or pod.finished or pod.metadata.deletion_timestamp:
            return None
        pending = self._scheduler.track(unbound_pod(pod), time.monotonic())
        if not (pending.demand.containers and self._preemption.is_allowed(asked.uid, proposed)):
            return None
        kept = self._scheduler.ledger.get(asked.uid)
        nodes = {**dict.fromkeys(crowded, ()), **proposed}
        if kept:  # Its earlier victims were there.
            nodes = {kept.node: proposed[kept.node]}
        plan, now = await self._planner.plan(pending, pod, nodes), time.monotonic()
        if plan is None:
            samples = len(self._scheduler.nodes) // max(len(nodes), SMALLEST_SAMPLE)
            self._preemption.found_nobody(pending, samples + 1, now)
        elif not self._preemption.nominate(pending, plan.node, plan.eviction, now):
            return None
        if not (plan and plan.victims and plan.node in proposed):
            self._preemption.clear_stale_nomination(pending, now)
        return plan

    async def _evict(self, pod: Metadata, plan: PreemptionPlan) -> list[Metadata]:
        guarded, evicted = {victim.uid for victim in plan.eviction.victims if victim.draws}, set()

        def on_evicted(victim: Metadata) -> None:
            evicted.add(victim.uid)
            metrics.PREEMPTED_PODS.inc()
            # By UID, as kube-scheduler does: their teams may not be able to see each other.
            message = f"evicted to make GPU room for pod {pod.uid} of higher priority"
            self._events.note("Pod", victim, "Preempted", message)

        victims = sorted(plan.victims, key=lambda victim: victim.uid not in guarded)
        await self._evictor.evict(victims, on_evicted)
        if evicted:
            message = f"evicting {len(evicted)} pod(s) of lower priority on {plan.node}"
            self._events.note("Pod", pod, "Preempting", message)
        return [victim for victim in plan.victims if victim.uid in evicted]
