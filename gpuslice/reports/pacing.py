"""Long work in a server, which stands still while somebody waits for an answer."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol, TypeVar

from gpuslice.domain.steps import Steps
from gpuslice.kube.fit.inquiry import paced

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
