"""Follows the cluster, and keeps the board's reports current."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

from gpuslice.domain.errors import UserError
from gpuslice.kube.agents import Agents
from gpuslice.kube.api import Api
from gpuslice.kube.gangs import named_membership
from gpuslice.kube.informer import Store
from gpuslice.kube.objects import Device, Node, Pod
from gpuslice.kube.pods import UNFINISHED
from gpuslice.kube.resources import DEVICES, NODES, PODS
from gpuslice.reports.snapshot import needing_device_crd, snapshot_of
from gpuslice.reports.status.cards import Selection, usage_of
from gpuslice.reports.team_facts import TeamWatch
from gpuslice.reports.usage.metering import read_metering
from gpuslice.runtime.process import run_together
from gpuslice.ui.board import Board
from gpuslice.ui.line import Line
from gpuslice.ui.views import Cluster, Waiting, use_view

_CHECK_SECONDS = 2
_EXPLAIN_SECONDS = 5


async def observe(api: Api, board: Board, name: str) -> None:
    board.post("cluster", Cluster(name=name))
    while True:
        try:
            await _Reading(api, board, name).run()
        except UserError as error:
            board.post("cluster", Cluster(name=name, problem=str(error)))
        await asyncio.sleep(_CHECK_SECONDS)


class _Reading:
    """Lasts until contact is lost. The next lists afresh, since a watch can die without a word."""

    def __init__(self, api: Api, board: Board, name: str) -> None:
        self._api, self._board, self._name = api, board, name
        self._changed, self._to_explain = asyncio.Event(), asyncio.Event()
        self._nodes = Store(api, NODES, Node, self._note_change)
        self._devices = Store(api, DEVICES, Device, self._note_change)
        self._pods = Store(api, PODS, Pod, self._note_change, field_selector=UNFINISHED)
        self._stores = self._nodes, self._devices, self._pods
        self._teams = TeamWatch(api, self._changed.set)
        self._snapshot = snapshot_of((), (), ())
        self._reported = asyncio.Event()
        self._line = Line(partial(board.post, "waiting"))

    async def run(self) -> None:
        await self._check_contact()
        watches = (it.run() for it in (*self._stores, self._teams))
        await run_together(*watches, self._keep_checking(), self._report_all())

    def _note_change(self, _: str) -> None:
        self._changed.set()

    async def _check_contact(self) -> None:
        with needing_device_crd():
            await self._api.request("GET", DEVICES.path(), query={"limit": "1"})

    async def _keep_checking(self) -> None:
        while True:
            await asyncio.sleep(_CHECK_SECONDS)
            await self._check_contact()
            self._post_state()

    def _post_state(self) -> None:
        problem = next((it.why_stale() for it in self._stores if it.error), None)
        # An earlier problem stands until there is a new report.
        if problem or self._reported.is_set():
            self._board.post("cluster", Cluster(name=self._name, problem=problem or ""))

    async def _report_all(self) -> None:
        for store in self._stores:
            await store.synced.wait()
        await self._teams.wait_until_synced()
        self._changed.set()
        await run_together(self._report(), self._measure(), self._explain())

    async def _report(self) -> None:
        while await self._changed.wait():
            self._changed.clear()
            async with _paced(least_seconds=0.5, rest=3):
                self._snapshot = snapshot_of(
                    self._nodes.objects.values(),
                    self._devices.objects.values(),
                    self._pods.objects.values(),
                    self._teams.facts,
                )
                self._teams.widen_for(self._snapshot.view)
                self._board.post("usage", usage_of(self._snapshot, Selection()))
                self._reported.set()
                self._post_state()
                self._line.cluster_changed()
                self._to_explain.set()

    async def _measure(self) -> None:
        agents = Agents(self._api)
        while await self._reported.wait():
            await self._board.until_wanted("use")
            # This asks every node's agent.
            async with _paced(least_seconds=5, rest=3):
                self._board.post("use", use_view(await read_metering(agents, self._snapshot)))

    async def _explain(self) -> None:
        while await self._to_explain.wait():
            await self._board.until_wanted("waiting")
            self._to_explain.clear()
            if not any(map(_may_wait, self._pods.objects.values())):
                self._board.post("waiting", Waiting())
                continue
            async with _paced(least_seconds=3, rest=2):
                try:
                    if await self._line.explain_for(self._api, _EXPLAIN_SECONDS):
                        self._to_explain.set()
                except UserError as error:
                    self._board.post("waiting", Waiting(problem=str(error)))
                    self._to_explain.set()


def _may_wait(pod: Pod) -> bool:
    """Whether it is unbound, and asks for an extended resource or belongs to a gang."""
    if pod.spec.node_name:
        return False
    containers = (*(pod.spec.init_containers or ()), *(pod.spec.containers or ()))
    extended = any("/" in name for it in containers for name in it.resources.limits)
    return extended or named_membership(pod.metadata) is not None


@asynccontextmanager
async def _paced(least_seconds: float, rest: float) -> AsyncIterator[None]:
    """Rest `rest` times as long as the work took, so that a large cluster is read less often."""
    started = time.monotonic()
    yield
    await asyncio.sleep(max(least_seconds, rest * (time.monotonic() - started)))
