"""Carry out clearances, and evict gangs whole."""

import asyncio
import time
from collections.abc import Collection, Mapping
from functools import partial

from gpuslice.kube.api import Api, KubeError
from gpuslice.kube.events import EventRecorder
from gpuslice.kube.feed import metadata_of
from gpuslice.kube.objects import Metadata
from gpuslice.scheduling.pods import UnboundPod
from gpuslice.scheduling.room.search import Clearance
from gpuslice.scheduling.room.victims import Right
from gpuslice.scheduling.scheduler import Scheduler
from gpuslice.scheduling.state.promise import Promise, State
from gpuslice_extender import metrics
from gpuslice_extender.preemption.clearing import Found, find_clearance
from gpuslice_extender.preemption.evictor import Evictor, pods_in
from gpuslice_extender.preemption.mover import note_move
from gpuslice_extender.wire import MetaVictims


class Clearer:
    def __init__(
        self,
        api: Api,
        scheduler: Scheduler,
        events: EventRecorder,
        evictor: Evictor,
        planning: asyncio.Lock,
    ) -> None:
        self._api = api
        self._scheduler = scheduler
        self._events = events
        self._evictor = evictor
        self._planning = planning

    async def clear_for(self, pod: UnboundPod) -> None:
        agenda, cleared = self._scheduler.agenda, False
        pending = self._scheduler.pods.get(pod.uid)
        try:
            for right in agenda.rights(pending, time.monotonic()) if pending else ():
                if found := await find_clearance(self._api, self._scheduler, pod.uid, right):
                    cleared = await self._carry_out(found)
                    break
        except KubeError as error:
            self._events.warn("Pod", metadata_of(pod), "PreemptionFailed", str(error))
        finally:
            agenda.done(time.monotonic(), cleared=cleared)

    async def release(self, waiting: UnboundPod, bound: Mapping[str, Promise]) -> None:
        message = (
            f"evicted because its gang has been below its minimum for too long: {waiting.name} "
            "has no room"
        )

        def evicted(victim: Metadata) -> None:
            metrics.RELEASED_PODS.inc()
            self._events.warn("Pod", victim, "GangReleased", message)

        try:
            pods = await pods_in(self._api, (it.namespace for it in bound.values()))
            if waiting.uid in self._scheduler.pods and not self._has_room(waiting.uid):
                victims = [pods[uid] for uid in bound if uid in pods]
                await self._evictor.evict_within_budgets(victims, evicted)
        except KubeError as error:
            self._events.warn("Pod", metadata_of(waiting), "GangReleaseFailed", str(error))

    async def revise(
        self, pod: UnboundPod, proposals: dict[str, MetaVictims]
    ) -> dict[str, MetaVictims]:
        """kube-scheduler's victims for a pod with no GPU. It would take single members of gangs."""
        scheduler, roster = self._scheduler, self._scheduler.gangs.roster
        victims = {node: [it.uid for it in each.pods or ()] for node, each in proposals.items()}
        victims = {node: uids for node, uids in victims.items() if not self._any_rival(pod, uids)}
        in_bind = {
            node: [*filter(scheduler.pods.get, filter(roster.gang_of, uids))]
            for node, uids in victims.items()
        }
        nodes = [node for node in victims if not in_bind[node]]
        if victims and not nodes:
            # It would delete a member that only waits in bind. That member's gang stands back.
            for uid in next(iter(in_bind.values())):
                scheduler.bind_abandoned(uid, "a more urgent pod needs its room", time.monotonic())
        single = [node for node in nodes if not any(map(roster.is_indivisible, victims[node]))]
        if single:
            return {node: proposals[node] for node in single}
        for node in nodes[:3]:
            if await self._evict_gangs(pod, victims[node]):
                return {node: proposals[node]}
        return {}

    async def _carry_out(self, found: Found) -> bool:
        clearance, agenda = found.clearance, self._scheduler.agenda
        lead = clearance.lead.spec
        async with self._planning:
            if not agenda.nominate(found.search, clearance, time.monotonic()):
                return False
        if clearance.right is Right.RESERVE:
            self._events.note("Pod", metadata_of(lead), *_about_reservation(clearance))
            return True
        victims = [found.pods[uid] for uid in clearance.victims if uid in found.pods]
        evicted = set[str]()

        def on_evicted(victim: Metadata) -> None:
            evicted.add(victim.uid)
            if kept := clearance.replacements.get(victim.uid):
                note_move(self._events, victim, kept.node, f"to make room for pod {lead.uid}")
            else:
                self._evicted(lead, victim)

        try:
            await self._evictor.evict_within_budgets(victims, on_evicted)
        except KubeError:
            agenda.failed(clearance, evicted)
            raise
        if victims:
            self._events.note("Pod", metadata_of(lead), *_about_victims(found))
        return True

    async def _evict_gangs(self, pod: UnboundPod, victims: Collection[str]) -> bool:
        roster, ledger = self._scheduler.gangs.roster, self._scheduler.ledger
        gangs = {roster.gang_of(uid) for uid in victims if roster.is_indivisible(uid)}
        members = {uid: it for gang in gangs if gang for uid, it in roster.placed(gang).items()}
        if any(
            it.priority >= pod.priority or it.state is not State.BOUND for it in members.values()
        ):
            return False
        try:
            pods = await pods_in(
                self._api, [pod.namespace, *(it.namespace for it in members.values())]
            )
            # Take no caller's word for it.
            real = pods.get(pod.uid)
            if not real or real.spec.node_name or real.spec.priority != pod.priority:
                return False
            whole = [pods[uid] for uid in members if uid in pods and ledger.get(uid)]
            await self._evictor.evict_within_budgets(whole, partial(self._evicted, pod))
        except KubeError as error:
            self._events.warn("Pod", metadata_of(pod), "PreemptionFailed", str(error))
            return False
        return True

    def _evicted(self, pod: UnboundPod, victim: Metadata) -> None:
        if self._scheduler.teams.are_rivals(pod.namespace, victim.namespace):
            metrics.RECLAIMED_PODS.inc()
            message = "evicted from borrowed GPU room, for a team that is under its min"
            self._events.note("Pod", victim, "Reclaimed", message)
        else:
            metrics.PREEMPTED_PODS.inc()
            message = f"evicted to make room for pod {pod.uid} of higher priority"
            self._events.note("Pod", victim, "Preempted", message)

    def _any_rival(self, pod: UnboundPod, victims: Collection[str]) -> bool:
        promises = filter(None, map(self._scheduler.ledger.get, victims))
        namespaces = (it.namespace for it in promises if it.footprint.shares)
        return any(self._scheduler.teams.are_rivals(pod.namespace, it) for it in namespaces)

    def _has_room(self, uid: str) -> bool:
        promise = self._scheduler.ledger.get(uid)
        return promise is not None and promise.state is not State.NOMINATED


def _about_reservation(clearance: Clearance) -> tuple[str, str]:
    """An event's reason and message."""
    nodes = {it.node for it in clearance.members.values()}
    if clearance.lead.spec.membership:
        return (
            "GangReserved",
            f"room on {len(nodes)} node(s) is kept for its gang as other pods end",
        )
    return "Reserved", f"room on node {min(nodes)} is kept for it as other pods end"


def _about_victims(found: Found) -> tuple[str, str]:
    victims = len(found.clearance.victims)
    if found.clearance.right is Right.MOVE:
        return "MakingRoom", f"moving {victims} pod(s) to other cards"
    kinds = {
        "that borrowed its team's share": found.reclaims,
        "of lower priority": victims - found.reclaims,
    }
    told = " and ".join(f"{count} pod(s) {kind}" for kind, count in kinds.items() if count)
    return "Preempting", f"evicting {told}"
