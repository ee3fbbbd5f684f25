"""Reconcile by name: duplicates merge, one name never runs twice at once, failures back off."""

import asyncio
from collections.abc import Awaitable, Callable

import structlog

from gpuslice.domain.errors import UserError
from gpuslice.runtime.process import run_together

MAX_BACKOFF_SECONDS = 30.0

# Returns the seconds after which to run again, if it should.
Reconcile = Callable[[str], Awaitable[float | None]]
log = structlog.get_logger()


class WorkQueue:
    def __init__(self, reconcile: Reconcile, workers: int = 1) -> None:
        self._reconcile = reconcile
        self._workers = workers
        self._queue: asyncio.Queue[str] = asyncio.Queue()
        self._wanted: set[str] = set()
        self._running: set[str] = set()
        self._timers: dict[str, asyncio.TimerHandle] = {}
        self._failures: dict[str, int] = {}

    def add(self, name: str) -> None:
        if name not in self._wanted:
            self._wanted.add(name)
            if name not in self._running:
                self._queue.put_nowait(name)

    async def run(self) -> None:
        try:
            await run_together(*(self._work() for _ in range(self._workers)))
        finally:
            # What was cut short stays queued, for a later run.
            for name in self._running:
                self._wanted.add(name)
                self._queue.put_nowait(name)
            self._running.clear()

    async def _work(self) -> None:
        while True:
            name = await self._queue.get()
            self._wanted.discard(name)
            self._running.add(name)
            if timer := self._timers.pop(name, None):
                timer.cancel()
            delay = await self._attempt(name)
            self._running.discard(name)
            if name in self._wanted:
                self._queue.put_nowait(name)
            elif delay is not None:
                self._timers[name] = asyncio.get_running_loop().call_later(delay, self.add, name)
            # A reconcile that never waits must not starve the watches.
            await asyncio.sleep(0)

    async def _attempt(self, name: str) -> float | None:
        try:
            delay = await self._reconcile(name)
        except Exception as error:
            failures = self._failures[name] = self._failures.get(name, 0) + 1
            unexpected = not isinstance(error, UserError)
            log.warning("reconcile failed", name=name, error=str(error), exc_info=unexpected)
            return min(MAX_BACKOFF_SECONDS, 0.1 * 2.0 ** min(failures, 10))
        self._failures.pop(name, None)
        return delay
