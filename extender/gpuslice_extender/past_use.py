"""Keep the teams' past use in the cluster, so that the next leader shares as this one would."""

import asyncio
from collections.abc import Callable

import structlog

from gpuslice.kube.api import Api, KubeError
from gpuslice.kube.events import EventRecorder
from gpuslice.kube.objects import ConfigMap
from gpuslice.kube.past_use import NAME, decode_record, encode_record, store_record
from gpuslice.kube.resources import CONFIG_MAPS
from gpuslice.kube.salvage import decode_object
from gpuslice.runtime import clock
from gpuslice.scheduling.scheduler import Scheduler

WRITE_SECONDS = 60.0
# With a short half-life, a record that is a minute old would be far off.
_WRITES_PER_HALF_LIFE = 60

log = structlog.get_logger()


class PastUseKeeper:
    def __init__(
        self,
        api: Api,
        scheduler: Scheduler,
        events: EventRecorder,
        namespace: str,
        half_life: float,
    ) -> None:
        self._api = api
        self._scheduler = scheduler
        self._events = events
        self._namespace = namespace
        self._half_life = half_life
        # A record that we could not fetch must not be replaced by what little we know.
        self._is_restored = False

    async def restore(self) -> None:
        """Before this replica decides, and once it knows the quotas and the pods."""
        self._is_restored = False
        try:
            body = await self._api.find(CONFIG_MAPS, NAME, self._namespace)
        except KubeError as error:
            log.warning("past use not read", error=str(error))
            return
        self._is_restored = True
        if body is None:
            return
        stored = decode_object(body, ConfigMap)
        if isinstance(record := decode_record(stored), str):
            message = f"{record}; it is replaced by what this extender has seen"
            self._events.warn("ConfigMap", stored.metadata, "UnreadablePastUse", message)
        else:
            self._scheduler.past_use_restored(record.as_of(clock.now()))

    async def run(self, why_closed: Callable[[], str | None]) -> None:
        wanted = self._half_life / _WRITES_PER_HALF_LIFE or WRITE_SECONDS
        while True:
            await asyncio.sleep(min(max(wanted, 1.0), WRITE_SECONDS))
            if why_closed() or not self._scheduler.view.teams():
                continue
            await (self._write() if self._is_restored else self.restore())

    async def _write(self) -> None:
        text = encode_record(self._scheduler.view.past_use(clock.now()), self._half_life)
        try:
            await store_record(self._api, self._namespace, text)
        except KubeError as error:
            log.warning("past use not written", error=str(error))
