"""Show on each node the room that is kept there, for the next leader and for `explain`."""

import asyncio
from collections.abc import Callable
from weakref import WeakValueDictionary

import structlog

from gpuslice.domain import names
from gpuslice.domain.kept_room import encode_kept
from gpuslice.kube.api import Api, KubeError, unless_gone
from gpuslice.kube.resources import NODES
from gpuslice.scheduling.scheduler import Scheduler

RETRY_SECONDS = 5.0
_AT_ONCE = 16

log = structlog.get_logger()


class KeptRoomWriter:
    def __init__(
        self, api: Api, scheduler: Scheduler, why_closed: Callable[[], str | None]
    ) -> None:
        self._api = api
        self._room = scheduler.room
        self._why_closed = why_closed
        self._writes = asyncio.Semaphore(_AT_ONCE)
        # So that an older record never lands after a newer one.
        self._locks = WeakValueDictionary[str, asyncio.Lock]()

    async def write(self, node: str) -> None:
        """A failure stops no eviction: the room is kept for as long as this leader lasts."""
        async with self._locks.setdefault(node, asyncio.Lock()), self._writes:
            if self._why_closed():
                return
            record = encode_kept(self._room.kept_on(node))
            patch = {"metadata": {"annotations": {names.KEPT_ROOM: record}}}
            try:
                await unless_gone(self._api.patch(NODES, node, patch))
            except KubeError as error:
                log.warning("kept room not shown", node=node, error=str(error))
                asyncio.get_running_loop().call_later(RETRY_SECONDS, self._room.not_shown_on, node)
