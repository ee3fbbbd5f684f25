"""Give the scheduler the teams' quotas, and write back to each what its team uses."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import structlog
from cachetools import TTLCache

from gpuslice.domain.names import LAST_GOOD
from gpuslice.domain.quantity import Quantity, QuantityError, parse_quantity
from gpuslice.kube.api import Api, KubeError
from gpuslice.kube.elastic_quotas import ElasticQuota, QuotaWatch, resolve
from gpuslice.kube.events import EventRecorder
from gpuslice.runtime.process import run_together
from gpuslice.scheduling.scheduler import Scheduler

WRITE_SECONDS = 1.0
RETRY_SECONDS = 5.0
# The controller of scheduler-plugins or nos may write its own figures there. We do not race it.
REWRITE_SECONDS = 30.0

log = structlog.get_logger()


class Quotas:
    def __init__(self, api: Api, scheduler: Scheduler, events: EventRecorder) -> None:
        self._api = api
        self._scheduler = scheduler
        self._events = events
        self._resolved: list[ElasticQuota] = []
        # By UID: the last figures that we wrote, and when.
        self._written: dict[str, tuple[dict[str, str | None], float]] = {}
        self._failed: TTLCache[str, bool] = TTLCache(4096, RETRY_SECONDS)
        self.watch = QuotaWatch(api, self._apply)

    async def run(self, why_closed: Callable[[], str | None]) -> None:
        await run_together(self.watch.run(), self._keep_writing(why_closed))

    def _apply(self) -> None:
        self._resolved = resolve(self.watch.objects.values())
        uids = {each.metadata.uid for each in self._resolved}
        self._written = {uid: it for uid, it in self._written.items() if uid in uids}
        self._scheduler.quotas_changed([each.quota for each in self._resolved if each.quota])

    async def _keep_writing(self, why_closed: Callable[[], str | None]) -> None:
        while True:
            await asyncio.sleep(WRITE_SECONDS)
            for each in () if why_closed() else self._resolved:
                self._report(each)
                try:
                    if each.metadata.uid not in self._failed:
                        await self._write(each)
                except KubeError as error:
                    self._failed[each.metadata.uid] = True
                    log.warning("quota not updated", quota=each.metadata.key, error=str(error))

    def _report(self, each: ElasticQuota) -> None:
        version = each.resource.api_version
        if each.problem:
            self._events.warn(each.kind, each.metadata, "InvalidQuota", each.problem, version)
        elif each.quota and each.quota.ignored:
            message = f"gpuslice limits only GPUs, and not {', '.join(each.quota.ignored)}"
            self._events.note(each.kind, each.metadata, "ResourcesIgnored", message, version)

    async def _write(self, each: ElasticQuota) -> None:
        metadata, now = each.metadata, time.monotonic()
        team = each.quota and self._scheduler.view.team(each.quota.name)
        if not (team and team.quota == each.quota):
            return
        patch = partial(self._api.patch, each.resource, metadata.name, namespace=metadata.namespace)
        used: dict[str, str | None] = {**team.quota.status_used(team.used)}
        last, when = self._written.get(metadata.uid, ({}, -REWRITE_SECONDS))
        stale = any(not _same(each.used.get(name), amount) for name, amount in used.items())
        if used != last or (stale and now > when + REWRITE_SECONDS):
            dropped = dict.fromkeys(last.keys() - used.keys())
            await patch({"status": {"used": used | dropped}}, subresource="status")
            self._written[metadata.uid] = used, now
        if each.record and metadata.annotations.get(LAST_GOOD) != each.record:
            # So that a malformed edit still leaves a limit after every extender has restarted.
            annotations = {LAST_GOOD: each.record}
            await patch({"metadata": {"uid": metadata.uid, "annotations": annotations}})


def _same(stored: Quantity | None, amount: str | None) -> bool:
    with suppress(QuantityError):
        return parse_quantity(str(stored)) == parse_quantity(str(amount))
    return False
