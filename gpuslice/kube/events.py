"""Kubernetes events. They are a courtesy: a failure to write one is only logged."""

import asyncio
from datetime import UTC, datetime

import structlog
from cachetools import TTLCache

from gpuslice.domain.text import printable
from gpuslice.kube.api import Api, Json, KubeError
from gpuslice.kube.objects import Metadata
from gpuslice.kube.resources import EVENTS

REPEAT_SECONDS = 600
MAX_QUEUED = 1000
MAX_MESSAGE_LENGTH = 1024

log = structlog.get_logger()


def timestamp() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


class EventRecorder:
    """Queues events without waiting, drops repeats, and writes them from `run`."""

    def __init__(self, api: Api, component: str) -> None:
        self._api = api
        self._component = component
        self._queue: asyncio.Queue[Json] = asyncio.Queue(MAX_QUEUED)
        self._recent: TTLCache[tuple[str, ...], bool] = TTLCache(4096, REPEAT_SECONDS)

    def warn(
        self, kind: str, about: Metadata, reason: str, message: str, api_version: str = "v1"
    ) -> None:
        self._record("Warning", kind, api_version, about, reason, message)

    def note(
        self, kind: str, about: Metadata, reason: str, message: str, api_version: str = "v1"
    ) -> None:
        self._record("Normal", kind, api_version, about, reason, message)

    async def run(self) -> None:
        while True:
            await self._write(await self._queue.get())

    async def flush(self) -> None:
        """For a command, which ends too soon for `run`."""
        while not self._queue.empty():
            await self._write(self._queue.get_nowait())

    async def _write(self, event: Json) -> None:
        try:
            await self._api.create(EVENTS, event, event["metadata"]["namespace"])
        except KubeError as error:
            log.warning("event not written", reason=event["reason"], error=str(error))

    def _record(
        self, level: str, kind: str, api_version: str, about: Metadata, reason: str, message: str
    ) -> None:
        message = printable(message)[:MAX_MESSAGE_LENGTH]
        identity = (about.key, about.uid, reason, message)
        if identity in self._recent:
            return
        self._recent[identity] = True
        report = log.warning if level == "Warning" else log.info
        report(message, reason=reason, **{kind.lower(): about.key})
        if self._queue.full():
            return
        now = timestamp()
        self._queue.put_nowait(
            {
                "metadata": {
                    "generateName": f"{self._component}-",
                    "namespace": about.namespace or "default",
                },
                "involvedObject": {
                    "apiVersion": api_version,
                    "kind": kind,
                    "namespace": about.namespace,
                    "name": about.name,
                    # kubectl describe finds a node's events by its name in this field.
                    "uid": about.name if kind == "Node" else about.uid,
                },
                "type": level,
                "reason": reason,
                "message": message,
                "source": {"component": self._component},
                "firstTimestamp": now,
                "lastTimestamp": now,
                "count": 1,
            }
        )
