"""Follows the cluster, and keeps the board's reports current."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from math import inf

from gpuslice.domain.errors import UserError
from gpuslice.kube.agents import Agents
from gpuslice.kube.api import Api
from gpuslice.kube.resources import DEVICES
from gpuslice.reports.explain.line import waits
from gpuslice.reports.explain.watched import ClusterWatch
from gpuslice.reports.pacing import Background
from gpuslice.reports.snapshot import needing_device_crd, snapshot_of
from gpuslice.reports.status.cards import Selection, making_usage
from gpuslice.reports.usage.metering import read_metering
from gpuslice.runtime.process import run_together
from gpuslice.ui.board import Board
from gpuslice.ui.line import Explained, Line
from gpuslice.ui.views import Cluster, Waiter, use_view, waiter_view

_CHECK_SECONDS = 2
# An explanation also depends on the time, and on what is not watched: PodGroups, claims and quotas.
# So the line is read again this soon after no change at all, and later while nobody looks.
REREAD_SECONDS = 10
_UNWATCHED_SECONDS = 20
# Where a reading takes less, whoever asks gets a new one unless the last is younger than this.
_QUICK_SECONDS = 0.5
# Explanations are posted after so much work on them.
_TURN_SECONDS = 0.5
# Work also takes long when it stands still for those who ask.
_LONGEST_REST_SECONDS = 10


class Observer:
    def __init__(self, api: Api, board: Board, name: str) -> None:
        self._api, self._board, self._name = api, board, name
        self._background = Background()
        self._line = Line(api, partial(board.post, "waiting"), self._background)
        self.snapshot = snapshot_of((), (), ())
        # The last watch that had listed the cluster.
        self._watch: ClusterWatch | None = None
        self._problem = ""
        self._to_report, self._reported = asyncio.Event(), asyncio.Event()
        self._to_read, self._to_explain, self._wanted = (asyncio.Event() for _ in range(3))
        self._reading = asyncio.Lock()
        self._read_at, self._read_seconds = -inf, inf

    async def run(self) -> None:
        self._board.post("cluster", Cluster(name=self._name))
        while True:
            try:
                await self._follow()
            except UserError as error:
                self._post_state(str(error))
            await asyncio.sleep(_CHECK_SECONDS)

    async def explain(self, namespace: str, name: str) -> Explained | None:
        """Ahead of all other work. None if no such pod waits for a GPU.

        Raises UserError if the cluster cannot be read, and the pod has no explanation yet.
        """
        if (watch := self._watch) is None:
            raise UserError(self._problem or "the cluster is still being read")
        if (pod := watch.pods.get(key := f"{namespace}/{name}")) is None or not waits(pod):
            return None
        self._wanted.set()
        if not self._line.is_read:
            await self._read_line(watch, unless_younger=0)
        elif self._read_seconds < _QUICK_SECONDS and not (self._problem or self._line.problem):
            with suppress(UserError):
                await self._read_line(watch, unless_younger=_QUICK_SECONDS)
        return await self._line.explain(key, watch.pods)

    async def row_of(self, namespace: str, name: str) -> Waiter | None:
        found = await self.explain(namespace, name)
        return waiter_view(*found) if found else None

    async def _follow(self) -> None:
        """Until contact is lost. The next call lists afresh, as a watch can die without a word."""
        self._reported.clear()
        await self._check_contact()
        watch = ClusterWatch(self._api, self._note_change, self._background.pace)
        await run_together(watch.run(), self._keep_checking(watch), self._report_all(watch))

    def _note_change(self) -> None:
        self._to_report.set()
        self._to_read.set()

    async def _check_contact(self) -> None:
        with needing_device_crd():
            await self._api.request("GET", DEVICES.path(), query={"limit": "1"})

    async def _keep_checking(self, watch: ClusterWatch) -> None:
        while True:
            await asyncio.sleep(_CHECK_SECONDS)
            await self._check_contact()
            # An earlier problem stands until there is a new report.
            if watch.problem or self._reported.is_set():
                self._post_state(watch.problem)

    def _post_state(self, problem: str) -> None:
        self._problem = problem
        self._board.post("cluster", Cluster(name=self._name, problem=problem))
        if not problem:
            self._board.confirm()
        elif self._line.is_read:
            self._note_line_problem(problem)

    def _note_line_problem(self, problem: str) -> None:
        self._line.problem = problem
        self._line.post()

    async def _report_all(self, watch: ClusterWatch) -> None:
        await watch.wait_until_synced()
        self._watch = watch
        self._note_change()
        jobs = self._report(watch), self._measure(), self._keep_reading(watch), self._explain()
        await run_together(*jobs)

    async def _report(self, watch: ClusterWatch) -> None:
        while await self._to_report.wait():
            self._to_report.clear()
            async with _resting(least_seconds=0.5, times=3):
                self.snapshot = snapshot = await watch.snapshot()
                usage = await self._background.pace(making_usage(snapshot, Selection()))
                self._board.post("usage", usage)
                self._reported.set()
                self._post_state(watch.problem)

    async def _measure(self) -> None:
        agents, pace = Agents(self._api), self._background.pace
        while await self._reported.wait():
            await self._board.until_wanted("use")
            # This asks every node's agent.
            async with _resting(least_seconds=5, times=3):
                metering = await read_metering(agents, self.snapshot, pace=pace)
                self._board.post("use", use_view(metering))

    async def _keep_reading(self, watch: ClusterWatch) -> None:
        """Also while nobody looks, so that whoever comes to ask need not wait for it."""
        await self._reported.wait()
        while True:
            self._wanted.clear()
            async with _resting(least_seconds=1, times=2):
                try:
                    await self._read_line(watch, unless_younger=0)
                except UserError as error:
                    self._note_line_problem(str(error))
            await _at_most(REREAD_SECONDS, self._to_read)
            await _at_most(_UNWATCHED_SECONDS if self._line.is_read else 0, self._wanted)

    async def _read_line(self, watch: ClusterWatch, unless_younger: float) -> None:
        asked_at = time.monotonic()
        async with self._reading:
            if self._read_at > asked_at - unless_younger and self._line.is_read:
                return
            started = time.monotonic()
            self._to_read.clear()
            any_waits = any(map(waits, watch.pods.values()))
            await self._line.take(await watch.dry_run() if any_waits else None)
            self._read_at = time.monotonic()
            self._read_seconds = self._read_at - started
        self._to_explain.set()

    async def _explain(self) -> None:
        while await self._to_explain.wait():
            await self._board.until_wanted("waiting")
            self._wanted.set()
            self._to_explain.clear()
            async with _resting(least_seconds=0, times=1):
                if await self._explain_until(time.monotonic() + _TURN_SECONDS):
                    self._to_explain.set()
                self._line.post()

    async def _explain_until(self, deadline: float) -> bool:
        """Returns whether any explanation may still be due."""
        try:
            while await self._line.explain_next():
                if time.monotonic() > deadline:
                    return True
        except UserError as error:
            self._line.problem = str(error)
            return True
        return False


async def _at_most(seconds: float, event: asyncio.Event) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()


@asynccontextmanager
async def _resting(least_seconds: float, times: float) -> AsyncIterator[None]:
    """Rest so many `times` as long as the work took, so that a large cluster is read less often."""
    started = time.monotonic()
    yield
    rest = min(times * (time.monotonic() - started), _LONGEST_REST_SECONDS)
    await asyncio.sleep(max(least_seconds, rest))
