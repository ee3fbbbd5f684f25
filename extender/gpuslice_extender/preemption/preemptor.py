"""The two ways into preemption.

When a node's totals are short, kube-scheduler proposes victims and we revise them. When the totals
suffice but no card has room, it proposes nothing, so we evict through the Eviction API ourselves.
"""

import asyncio
import time
from collections.abc import Callable, Collection, Mapping

import msgspec

from gpuslice.domain.allocation import peak_shares
from gpuslice.domain.footprint import footprint_of
from gpuslice.domain.refusal import Refusal
from gpuslice.domain.request import RequestError
from gpuslice.kube.api import Api, ApiError, KubeError
from gpuslice.kube.events import EventRecorder
from gpuslice.kube.evictions import evict
from gpuslice.kube.node_fit import requests_of
from gpuslice.kube.objects import Pod
from gpuslice.kube.pods import demand_of
from gpuslice.kube.resources import PODS, is_name
from gpuslice.scheduling.ledger import Ledger
from gpuslice_extender import metrics
from gpuslice_extender.preemption.nominations import PATIENCE_SECONDS, Nomination, Nominations
from gpuslice_extender.preemption.objects import Neighbour
from gpuslice_extender.preemption.planner import Plan, Planner
from gpuslice_extender.wire import MetaPod, MetaVictims, PreemptArgs, PreemptResult

# kube-scheduler's own proposals, if any, arrive within this time and may be gentler than ours.
PROPOSAL_SECONDS = 0.5
MAX_REFUSED_PODS = 256


class Preemptor:
    def __init__(
        self,
        api: Api,
        ledger: Ledger,
        nominations: Nominations,
        events: EventRecorder,
        why_closed: Callable[[], str | None],
    ) -> None:
        self._api = api
        self._ledger = ledger
        self._nominations = nominations
        self._events = events
        self._why_closed = why_closed
        self._planner = Planner(api, ledger, nominations)
        self._refused: dict[str, tuple[Pod, list[str], float]] = {}
        # One plan at a time, so that two urgent pods never count on the same victim.
        self._planning = asyncio.Lock()

    def consider(self, pod: Pod, refused: Mapping[Refusal, list[str]]) -> None:
        """Filter has refused every node that kube-scheduler's own checks passed."""
        if not (self._may_preempt(pod) and self._nominations.any_holder_below(pod.spec.priority)):
            return
        nodes = [node for why, some in refused.items() if why.eviction_may_help for node in some]
        if nodes and len(self._refused) < MAX_REFUSED_PODS:
            self._refused[pod.metadata.uid] = pod, nodes, time.monotonic() + PROPOSAL_SECONDS

    async def evict_for_refused_pods(self) -> None:
        now = time.monotonic()
        due = [pod for pod, _, when in self._refused.values() if when <= now]
        for pod in sorted(due, key=lambda pod: -pod.spec.priority):
            if pod.metadata.uid in self._refused:
                await self._make_room(pod, {})

    async def revise(self, args: PreemptArgs) -> PreemptResult:
        proposals = args.proposals()
        try:
            if not demand_of(args.pod).containers:
                return PreemptResult(proposals)
        except RequestError:
            return PreemptResult({})
        proposed = {
            node: {victim.uid for victim in victims.pods or ()}
            for node, victims in proposals.items()
            if is_name(node)
        }
        # One node only: then we know which slice to keep before any victim has gone.
        plan = await self._make_room(args.pod, proposed)
        if plan is None or plan.node not in proposed or not plan.victims:
            return PreemptResult({})
        return PreemptResult({plan.node: MetaVictims([MetaPod(each.uid) for each in plan.victims])})

    def _may_preempt(self, pod: Pod) -> bool:
        metadata = pod.metadata
        return (
            pod.spec.preemption_policy != "Never"
            and is_name(metadata.namespace)
            and is_name(metadata.name)
            and not self._nominations.awaits_victims(metadata.uid)
        )

    async def _make_room(self, pod: Pod, proposed: Mapping[str, Collection[str]]) -> Plan | None:
        """Reserve the best node, and evict there unless kube-scheduler is about to."""
        _, crowded, _ = self._refused.pop(pod.metadata.uid, (pod, [], 0.0))
        async with self._planning:
            if not self._may_preempt(pod):
                return None
            try:
                plan = await self._nominate(pod, {**dict.fromkeys(crowded, ()), **proposed})
                if plan and plan.victims:
                    if plan.node not in proposed:
                        await self._evict(plan)
                    self._announce(pod, plan)
            except KubeError as error:
                self._nominations.withdraw(pod.metadata.uid)
                self._events.warn("Pod", pod.metadata, "PreemptionFailed", str(error))
                return None
        return plan

    async def _nominate(self, asked: Pod, nodes: Mapping[str, Collection[str]]) -> Plan | None:
        # Only a pod that really waits may cost another its life, so take no caller's word for it.
        uid = asked.metadata.uid
        body = await self._api.find(PODS, asked.metadata.name, asked.metadata.namespace)
        pod = msgspec.json.decode(body or b"{}", type=Neighbour)
        waits = pod.metadata.uid == uid and not (pod.spec.node_name or pod.finished)
        if not waits or pod.metadata.deletion_timestamp or not self._may_preempt(pod):
            return None
        try:
            demand = demand_of(pod)
        except RequestError:
            return None
        plan = await self._planner.plan(pod, demand, nodes)
        awaited = {*plan.leaving, *(victim.uid for victim in plan.victims)} if plan else set()
        found_room = self._ledger.is_booked(uid) or self._nominations.priority_of(uid) is not None
        if plan is None or not awaited or found_room:
            self._nominations.withdraw(uid)
            return None
        claim = footprint_of(plan.node, demand, peak_shares(plan.eviction.placement))
        deadline = time.monotonic() + PATIENCE_SECONDS
        self._nominations.add(
            uid, Nomination(pod.spec.priority, claim, requests_of(pod), awaited, deadline)
        )
        return plan

    async def _evict(self, plan: Plan) -> None:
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

    def _announce(self, pod: Pod, plan: Plan) -> None:
        metrics.PREEMPTED_PODS.inc(len(plan.victims))
        # By UID, as kube-scheduler does: the two may belong to teams that cannot see each other.
        for victim in plan.victims:
            message = f"evicted to make GPU room for pod {pod.metadata.uid} of higher priority"
            self._events.note("Pod", victim, "Preempted", message)
        message = f"evicting {len(plan.victims)} pod(s) of lower priority on {plan.node}"
        self._events.note("Pod", pod.metadata, "Preempting", message)
