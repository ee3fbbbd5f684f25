"""Give the scheduler the teams' quotas, and write back to each what its team uses."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from math import inf

import structlog

from gpuslice.domain.names import LAST_GOOD
from gpuslice.domain.quantity import Quantity, QuantityError, parse_quantity
from gpuslice.kube.api import Api, KubeError
from gpuslice.kube.elastic_quotas import KOORDINATOR, QUEUES, ElasticQuota
from gpuslice.kube.events import REPEAT_SECONDS, EventRecorder
from gpuslice.kube.quota_teams import resolve
from gpuslice.kube.quota_watch import QuotaWatch
from gpuslice.runtime.process import run_together
from gpuslice.scheduling.scheduler import Scheduler
from gpuslice.scheduling.view import TeamUse

WRITE_SECONDS = 1.0
# How many quotas get a write or an event in that time. Those that have waited longest go first.
WRITES = 25
RETRY_SECONDS = 5.0
# Another controller may write its own figures there. We do not race it.
REWRITE_SECONDS = 30.0
# A stream of edits gets at most this part of the extender's time.
_BUSY = 0.1

log = structlog.get_logger()


@dataclass
class _Sent:
    """What we last did for one quota, and when."""

    at: float = -inf
    used: dict[str, str | None] = field(default_factory=dict)
    used_at: float = -inf
    said: tuple[object, ...] = ()
    said_at: float = -inf
    failed_at: float = -inf


class Quotas:
    def __init__(self, api: Api, scheduler: Scheduler, events: EventRecorder) -> None:
        self._api = api
        self._scheduler = scheduler
        self._events = events
        self._resolved: list[ElasticQuota] = []
        # By UID.
        self._sent: dict[str, _Sent] = {}
        self._changed = asyncio.Event()
        self._watch = QuotaWatch(api, self._changed.set)
        self.applied = asyncio.Event()

    async def run(self, why_closed: Callable[[], str | None]) -> None:
        await run_together(self._watch.run(), self._follow(), self._keep_writing(why_closed))

    async def _follow(self) -> None:
        # Until every kind is listed, a parent may only seem to be missing.
        await self._watch.wait_until_synced()
        while True:
            self._changed.clear()
            began = time.monotonic()
            self._resolved = resolve(self._watch.objects.values())
            uids = (each.metadata.uid for each in self._resolved)
            self._sent = {uid: self._sent.get(uid) or _Sent() for uid in uids}
            self._scheduler.quotas_changed([each.quota for each in self._resolved if each.quota])
            self.applied.set()
            await asyncio.sleep((time.monotonic() - began) * (1 / _BUSY - 1))
            await self._changed.wait()

    async def _keep_writing(self, why_closed: Callable[[], str | None]) -> None:
        while True:
            await asyncio.sleep(WRITE_SECONDS)
            if self._resolved and not why_closed():
                await self._write_some()

    async def _write_some(self) -> None:
        teams = {team.quota.name: team for team in self._scheduler.view.teams()}
        turns = [(self._sent[each.metadata.uid], each) for each in self._resolved]
        left, now = WRITES, time.monotonic()
        for sent, each in sorted(turns, key=lambda it: it[0].at):
            has_sent = self._report(each, sent, now)
            team = teams.get(each.quota.name) if each.quota else None
            try:
                if team and now > sent.failed_at + RETRY_SECONDS:
                    has_sent |= await self._write(each, team, sent, now)
            except KubeError as error:
                sent.failed_at, has_sent = time.monotonic(), True
                log.warning("quota not updated", quota=each.metadata.key, error=str(error))
            if has_sent:
                sent.at, left = now, left - 1
            if not left:
                return

    def _report(self, each: ElasticQuota, sent: _Sent, now: float) -> bool:
        ignored, unheeded = (each.quota.ignored, each.unheeded) if each.quota else ((), ())
        said = each.faults, unheeded, ignored
        if not any(said) or (said == sent.said and now < sent.said_at + REPEAT_SECONDS + 1):
            return False
        sent.said, sent.said_at, version = said, now, each.resource.api_version
        if each.problem:
            self._events.warn(each.kind, each.metadata, "InvalidQuota", each.problem, version)
        elif ignored:
            message = f"gpuslice limits only GPUs, and not {', '.join(ignored)}"
            self._events.note(each.kind, each.metadata, "ResourcesIgnored", message, version)
        if unheeded:
            message = each.unheeded_warning
            self._events.warn(each.kind, each.metadata, "FieldsIgnored", message, version)
        return True

    async def _write(self, each: ElasticQuota, team: TeamUse, sent: _Sent, now: float) -> bool:
        """False if there was nothing to write. A Queue's status is KAI's own, in other terms."""
        stored = self._watch.objects.get((each.resource, each.metadata.key))
        if not (stored and team.quota.resources) or each.resource == QUEUES:
            return False
        metadata = stored.metadata
        patch = partial(self._api.patch, each.resource, metadata.name, namespace=metadata.namespace)
        used: dict[str, str | None] = {**team.quota.status_used(team.used)}
        dropped = dict.fromkeys(sent.used.keys() - used.keys())
        is_due = used != sent.used or now > sent.used_at + REWRITE_SECONDS
        differs = (not _same(stored.used.get(name), amount) for name, amount in used.items())
        if is_stale := is_due and (bool(dropped) or any(differs)):
            subresource = "" if each.resource == KOORDINATOR else "status"
            await patch({"status": {"used": used | dropped}}, subresource=subresource)
            sent.used_at = now
        sent.used = used
        if is_new := bool(stored.record and metadata.annotations.get(LAST_GOOD) != stored.record):
            # So that a malformed edit still leaves a limit after every extender has restarted.
            annotations = {LAST_GOOD: stored.record}
            await patch({"metadata": {"uid": metadata.uid, "annotations": annotations}})
        return is_stale or is_new


def _same(stored: Quantity | None, amount: str | None) -> bool:
    with suppress(QuantityError):
        return parse_quantity(str(stored)) == parse_quantity(str(amount))
    return False
