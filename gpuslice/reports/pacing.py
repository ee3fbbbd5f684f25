"""Long work in a server, which stands still while somebody waits for an answer."""

import asyncio
import time
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager
from math import inf
from typing import Protocol, TypeVar

from gpuslice.domain.steps import Steps
from gpuslice.kube.fit.inquiry import paced

_LOOK_SECONDS = 0.02

T = TypeVar("T")


class Pace(Protocol):
    async def __call__(self, steps: Steps[T], /) -> T: ...


class Background:
    def __init__(self) -> None:
        self._pauses = 0
        self._may_run = asyncio.Event()
        self._may_run.set()

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._pauses += 1
        self._may_run.clear()
        try:
            yield
        finally:
            self._pauses -= 1
            if not self._pauses:
                self._may_run.set()

    async def until_resumed(self) -> None:
        while self._pauses:
            await self._may_run.wait()

    async def pace(self, steps: Steps[T]) -> T:
        result: list[T] = []

        def until_paused() -> Steps[None]:
            try:
                while not self._pauses:
                    yield next(steps)
            except StopIteration as stop:
                result.append(stop.value)

        while not result:
            await self.until_resumed()
            await paced(until_paused())
        return result[0]


class Allowance:
    """So much CPU time for several jobs together. A busy machine does not shorten it."""

    def __init__(self, seconds: float = inf) -> None:
        self._left = seconds
        # Whether a job was given up.
        self.ran_out = False

    async def spend_on(self, job: Coroutine[object, object, T]) -> T | None:
        if self._left == inf:
            return await job
        task = asyncio.create_task(job)
        try:
            while self._left > 0 and not task.done():
                started = time.thread_time()
                await asyncio.wait([task], timeout=_LOOK_SECONDS)
                self._left -= time.thread_time() - started
        finally:
            self.ran_out |= (is_given_up := task.cancel())
        return None if is_given_up else task.result()
