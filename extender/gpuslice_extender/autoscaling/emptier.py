"""Move the last pods off a nearly empty node: all of them, or none."""

import asyncio
import time
from collections.abc import Callable, Container, Sequence

from gpuslice.kube.api import Api, KubeError
from gpuslice.kube.autoscalers import keeps_its_node
from gpuslice.kube.events import EventRecorder
from gpuslice.kube.fit.replacements import unfit_moves
from gpuslice.kube.informer import field_equals, list_all
from gpuslice.kube.objects import KubeObject, Metadata, Pod
from gpuslice.kube.pods import UNFINISHED
from gpuslice.kube.resources import PODS
from gpuslice.scheduling.room.consolidation import Plan
from gpuslice.scheduling.room.victims import Budgets
from gpuslice.scheduling.scaling.emptying import Emptying
from gpuslice.scheduling.scheduler import Scheduler
from gpuslice_extender.preemption.clearing import MAX_ROUNDS, read_budgets
from gpuslice_extender.preemption.evictor import Evictor, pods_in
from gpuslice_extender.preemption.mover import note_move

LOOK_SECONDS = 5.0


class Emptier:
    def __init__(
        self,
        api: Api,
        scheduler: Scheduler,
        events: EventRecorder,
        why_closed: Callable[[], str | None],
    ) -> None:
        self._api = api
        self._scheduler = scheduler
        self._events = events
        self._why_closed = why_closed
        self._evictor = Evictor(api, why_closed)
        after = scheduler.gangs.patience.move_after
        self._emptying = Emptying(scheduler.books, scheduler.moves, after)

    async def run(self, staying: Container[str]) -> None:
        while True:
            await asyncio.sleep(LOOK_SECONDS)
            if not self._why_closed() and (
                node := self._emptying.take_due(time.monotonic(), staying)
            ):
                try:
                    await self._empty(node)
                except KubeError as error:
                    self._events.warn("Node", Metadata(name=node), "NotEmptied", str(error))

    async def _empty(self, node: str) -> None:
        if not self._emptying.plan(node, Budgets()) or await self._would_stay(node):
            return
        # Only now, as reading them can take long.
        budgets = await read_budgets(self._api)
        plan = self._emptying.plan(node, budgets)
        pods = await pods_in(self._api, (it.namespace for it in plan.values()))
        for _ in range(MAX_ROUNDS):
            checked = _destinations(plan)
            unfit = await unfit_moves(self._api, self._scheduler, checked, pods)
            for uid, each in unfit.items():
                self._scheduler.replicas.bar(uid, each.nodes, time.monotonic())
            # Afresh in any case, as the cluster has gone on meanwhile.
            plan = self._emptying.plan(node, budgets)
            if not plan or not plan.keys() <= pods.keys():
                return
            if not unfit and _destinations(plan) == checked:
                await self._move(node, plan, [pods[uid] for uid in plan])
                return

    async def _would_stay(self, node: str) -> bool:
        selector = f"{field_equals('spec.nodeName', node)},{UNFINISHED}"
        pods = await list_all(self._api, PODS, KubeObject, field_selector=selector)
        return any(keeps_its_node(pod.metadata) for pod in pods)

    async def _move(self, node: str, plan: Plan, pods: Sequence[Pod]) -> None:
        moves, evicted = self._scheduler.moves, set[str]()
        for uid, kept in plan.items():
            moves.begin(uid, kept, time.monotonic())

        def on_evicted(pod: Metadata) -> None:
            evicted.add(pod.uid)
            note_move(self._events, pod, plan[pod.uid].node, f"so that node {node} can be removed")

        try:
            await self._evictor.evict_within_budgets(pods, on_evicted)
        finally:
            for uid in plan.keys() - evicted:
                moves.cancel(uid)


def _destinations(plan: Plan) -> dict[str, str]:
    return {uid: kept.node for uid, kept in plan.items()}
