"""Move the last pods off a nearly empty node: all of them, or none."""

import asyncio
from collections.abc import Callable, Container

from gpuslice.kube.api import Api, KubeError
from gpuslice.kube.events import EventRecorder
from gpuslice.kube.fit.inquiry import MAX_ROUNDS, Found, paced
from gpuslice.kube.fit.reader import Reader
from gpuslice.kube.fit.removal import would_be_kept
from gpuslice.kube.objects import Metadata
from gpuslice.runtime import clock
from gpuslice.scheduling.scheduler import Scheduler
from gpuslice_extender.eviction import Executor

LOOK_SECONDS = 5.0


class Emptier:
    def __init__(
        self,
        api: Api,
        scheduler: Scheduler,
        events: EventRecorder,
        executor: Executor,
        why_closed: Callable[[], str | None],
    ) -> None:
        self._api = api
        self._emptying = scheduler.emptying
        self._view = scheduler.view
        self._events = events
        self._executor = executor
        self._why_closed = why_closed

    async def run(self, staying: Container[str]) -> None:
        while True:
            await asyncio.sleep(LOOK_SECONDS)
            if self._why_closed():
                continue
            if node := await paced(self._emptying.take_due(clock.now(), staying)):
                try:
                    async with self._executor.turn:
                        await self._empty(node)
                except KubeError as error:
                    self._events.warn("Node", Metadata(name=node), "NotEmptied", str(error))

    async def _empty(self, node: str) -> None:
        inquiry = self._executor.inquiry()
        for _ in range(MAX_ROUNDS):
            plan = await paced(self._emptying.plan(node, inquiry.budgets, clock.now()))
            if not plan.victims:
                return
            if isinstance(found := await inquiry.check(plan), Found):
                if not await would_be_kept(Reader(self._api), self._view, node, found.victims):
                    await self._executor.carry_out(found)
                return
