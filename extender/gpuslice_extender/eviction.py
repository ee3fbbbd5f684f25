"""Carry out every plan: check it, keep its room, and evict its victims.

Evictions go through the Eviction API, which takes each victim off its budget at once.
kube-scheduler only deletes, so a budget would allow victim after victim until its controller woke.
"""

import asyncio
from collections import Counter
from collections.abc import Callable
from contextlib import suppress

import structlog

from gpuslice.domain import names
from gpuslice.domain.cause import Cause
from gpuslice.domain.reasons import Reason
from gpuslice.kube.api import Api, ApiError, KubeError
from gpuslice.kube.events import EventRecorder
from gpuslice.kube.evictions import Evictor
from gpuslice.kube.feed import metadata_of
from gpuslice.kube.fit.inquiry import Found, Inquiry
from gpuslice.kube.fit.reader import Reader
from gpuslice.kube.moves import annotate
from gpuslice.kube.objects import Metadata, Pod
from gpuslice.runtime import clock
from gpuslice.scheduling.actions import RefuseMove
from gpuslice.scheduling.plan import Plan, Remedy, Stale, Victim
from gpuslice.scheduling.pods import UnboundPod
from gpuslice.scheduling.scheduler import Scheduler
from gpuslice_extender import metrics
from gpuslice_extender.idle import stop_notebook
from gpuslice_extender.kept_room import KeptRoomWriter

# On a busy cluster, a plan may be stale by the time that it has been checked.
_ATTEMPTS = 3
_WHOM = {
    Reason.BURST: "from memory beyond their request",
    Reason.RECLAIMED: "that borrowed its team's share",
    Reason.REBALANCED: "of teams far over their fair share",
    Reason.PREEMPTED: "of lower priority",
    Reason.IDLE: "past their idle timeout",
    Reason.DISPLACED: "labelled as opportunistic",
}

log = structlog.get_logger()


class Executor:
    def __init__(
        self,
        api: Api,
        scheduler: Scheduler,
        events: EventRecorder,
        why_closed: Callable[[], str | None],
    ) -> None:
        self.evictor = Evictor(api, events, why_closed)
        self.kept_room = KeptRoomWriter(api, scheduler, why_closed)
        # One plan at a time, so that each sees what the last took of a budget or a Job's retries.
        self.turn = asyncio.Lock()
        self._api = api
        self._scheduler = scheduler
        self._room = scheduler.room
        self._events = events

    def inquiry(self) -> Inquiry:
        return Inquiry(Reader(self._api), self._scheduler, clock.now)

    async def make_room(self, pod: UnboundPod) -> None:
        helped = False
        try:
            async with self.turn:
                for _ in range(_ATTEMPTS):
                    if not (found := await self._search(pod)):
                        break
                    if helped := await self.carry_out(found):
                        break
        except KubeError as error:
            # The error may name a pod or a budget of another namespace.
            log.warning("no room made", pod=metadata_of(pod).key, error=str(error))
            status = f" with status {error.status}" if isinstance(error, ApiError) else ""
            message = (
                f"a request to the API server failed{status}; the extender's log has the cause"
            )
            self._events.warn("Pod", metadata_of(pod), "PreemptionFailed", message)
        finally:
            self._room.done(pod.uid, clock.now(), helped=helped)

    async def move_on_request(self, plan: Plan) -> None:
        """A refusal ends the request. After an error or a spent budget, it is tried again."""
        inquiry = self.inquiry()
        pods = [
            Metadata(
                name=plan.requests[it.uid].pod_name, namespace=it.promise.namespace, uid=it.uid
            )
            for it in plan.victims
        ]
        try:
            async with self.turn:
                if isinstance(found := await inquiry.check(plan), Found):
                    await self.carry_out(found)
                    return
        except KubeError as error:
            refusal, ends = str(error), False
        else:
            refusal, ends = inquiry.objection, not inquiry.met_a_budget
        for pod in pods:
            await self._answer(pod, refusal, ends=ends)

    async def stop_excess(self, node: str) -> None:
        refused: set[str] = set()
        async with self.turn:
            while plan := self._room.find_offender(node, clock.now(), refused):
                (victim,), reader = plan.victims, Reader(self._api)
                inquiry, pod = Inquiry(reader, self._scheduler, clock.now), None
                try:
                    pod = (await reader.bound({victim.uid: victim.promise})).get(victim.uid)
                    found = await inquiry.check(plan)
                    if isinstance(found, Found) and await self.carry_out(found):
                        continue
                    objection = inquiry.objection
                except KubeError as error:
                    objection = str(error)
                if not (pod and objection):  # The books are behind, so the next count decides.
                    return
                refused.add(victim.uid)
                why = "for staying over its GPU memory grant"
                why = "to yield its compute" if victim.reason is Reason.YIELDED else why
                message = f"not evicted yet {why}: {objection}"
                self._events.warn("Pod", pod.metadata, "GpuEvictionFailed", message)

    async def refuse(self, move: RefuseMove) -> None:
        pod = Metadata(name=move.name, namespace=move.namespace, uid=move.uid)
        await self._answer(pod, move.reason, ends=True)

    async def carry_out(self, found: Found) -> bool:
        """With the turn held. False if the plan is stale."""
        plan, evicted = found.plan, set[str]()
        if isinstance(kept := self._room.commit(plan, clock.now(), found.facts), Stale):
            return False
        reasons = {victim.uid: victim.reason for victim in plan.victims}

        def on_evicted(pod: Pod) -> None:
            evicted.add(pod.metadata.uid)
            metrics.EVICTED_PODS[reasons[pod.metadata.uid]].inc()

        victims = (it for it in plan.victims if it.uid in found.victims)
        causes = [(found.victims[it.uid], _cause(found, it)) for it in victims]
        try:
            # Before anybody goes, so that the next leader knows whom the room is for.
            await asyncio.gather(*(self.kept_room.write(it.node) for it in kept))
            await self.evictor.evict(causes, on_evicted, reasons.keys() - found.budgets)
        except KubeError as error:
            self._room.failed(plan, evicted)
            if not (plan.claimant and plan.remedy is Remedy.RELEASE):
                raise
            self._events.warn("Pod", metadata_of(plan.claimant), "GangReleaseFailed", str(error))
            return False
        finally:
            for uid in (it for it in evicted if reasons[it] is Reason.IDLE):
                await stop_notebook(self._api, self._events, found.victims[uid].metadata)
        if plan.claimant and (news := _news(plan)):
            self._events.note("Pod", metadata_of(plan.claimant), *news)
        return True

    async def _search(self, pod: UnboundPod) -> Found | None:
        inquiry = self.inquiry()
        for remedy in self._room.remedies(pod.uid, clock.now()):
            inquiry.objection = ""
            if isinstance(found := await inquiry.find(pod.uid, remedy), Found):
                return found
            if remedy is Remedy.RELEASE and inquiry.objection:
                self._events.warn("Pod", metadata_of(pod), "GangReleaseFailed", inquiry.objection)
        return None

    async def _answer(self, pod: Metadata, refusal: str, *, ends: bool) -> None:
        self._events.warn("Pod", pod, "MoveRefused", refusal)
        withdrawn = {names.MOVE_TO: None} if ends else {}
        with suppress(KubeError):
            await annotate(self._api, pod, {**withdrawn, names.MOVE_REFUSED: refusal})


def _cause(found: Found, victim: Victim) -> Cause:
    plan = found.plan
    claimant = found.neighbour.metadata if found.neighbour else plan.claimant
    return Cause(
        reason=victim.reason,
        team=victim.team,
        for_pod=f"{claimant.namespace}/{claimant.name}" if claimant else "",
        for_gang=plan.gang,
        for_team=plan.team,
        to_node=victim.destination.node if victim.destination else "",
        detail=victim.detail or plan.detail,
    )


def _news(plan: Plan) -> tuple[str, str] | None:
    """The reason and message of the claimant's event."""
    nodes = sorted({it.node for it in plan.placements.values()})
    where = f"{len(nodes)} node(s)" if plan.gang else "".join(nodes)
    if plan.remedy is Remedy.RESERVE and plan.gang:
        return "GangReserved", f"room on {where} is kept for its gang as other pods end"
    if plan.remedy is Remedy.RESERVE:
        return "Reserved", f"room on node {where} is kept for it as other pods end"
    counts = Counter(victim.reason for victim in plan.victims)
    whom = " and ".join(f"{counts[it]} pod(s) {text}" for it, text in _WHOM.items() if counts[it])
    if plan.destinations:
        also = f", and evicting {whom}" * bool(whom)
        return "MakingRoom", f"moving {len(plan.destinations)} pod(s) to other cards{also}"
    return ("Preempting", f"evicting {whom} on {where}") if whom else None
