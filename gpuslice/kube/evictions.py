"""Evict several pods, or none of them. Nothing else calls the Eviction API.

Every victim is rehearsed, then stamped, then written into the history, and only then evicted. So
whenever this process dies, an evicted pod has its record, and any other has a stamp to undo it by.
"""

import asyncio
import secrets
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Container, Iterable, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial
from http import HTTPStatus
from operator import call
from typing import TypeVar

import structlog

from gpuslice.domain.cause import Cause, sentence_of
from gpuslice.domain.reasons import Reason
from gpuslice.kube.api import Api, ApiError, Json, KubeError, UnreachableError
from gpuslice.kube.events import EventRecorder
from gpuslice.kube.eviction_stamps import (
    Stamp,
    edit_metadata,
    read_pod,
    stamp_of,
    stamping,
    unstamping,
)
from gpuslice.kube.history import add_records, remove_records
from gpuslice.kube.history_records import claim_of, record_of
from gpuslice.kube.jobs import TrackedPod, find_job, job_owner
from gpuslice.kube.objects import Metadata, Pod
from gpuslice.kube.resources import PODS

__all__ = ["Cause", "Evictor", "evict"]

AT_ONCE = 16
# A younger stamp may be a command's, or its request may still be in the API server.
ABANDONED_SECONDS = 60.0
REPAIR_SECONDS = 1.0
_WARNINGS = (Reason.RELEASED, Reason.OVER_GRANT)

T = TypeVar("T")
log = structlog.get_logger()


async def evict(api: Api, pod: Metadata, *, dry_run: bool = False) -> None:
    """The bare request: for this very pod, and never a later one of its name."""
    eviction = {
        "apiVersion": "policy/v1",
        "kind": "Eviction",
        "metadata": {"name": pod.name, "namespace": pod.namespace},
        "deleteOptions": {"preconditions": {"uid": pod.uid}, "dryRun": ["All"] if dry_run else []},
    }
    await api.request("POST", PODS.path(pod.name, pod.namespace, "eviction"), eviction)


@dataclass(eq=False)
class _Victim:
    pod: Pod
    cause: Cause
    stamp: Stamp
    # Whether anything may have been written that an undo must take back.
    touched: bool = False
    # The records of earlier attempts, whose stamps ours replaces.
    superseded: set[str] = field(default_factory=set)

    @property
    def record_key(self) -> str:
        return self.stamp.record_key(self.pod.metadata)

    @property
    def own_cause(self) -> Cause:
        """As its namespace is told."""
        return self.cause.as_seen_from([self.pod.metadata.namespace])

    @property
    def claim_key(self) -> str:
        """An attempt is for one claimant."""
        return f"claim.{self.stamp.attempt}"


class Evictor:
    def __init__(
        self,
        api: Api,
        events: EventRecorder | None,
        why_closed: Callable[[], str | None] = lambda: None,
    ) -> None:
        self._api = api
        self._events = events
        self._why_closed = why_closed
        self._in_flight: set[str] = set()
        # By UID, each with the time since which we have seen its stamp: our own clock is the
        # only one to trust.
        self._stamped: dict[str, tuple[Metadata, Stamp, float]] = {}

    async def evict(
        self,
        victims: Sequence[tuple[Pod, Cause]],
        on_evicted: Callable[[Pod], None] = lambda pod: None,
        unbudgeted: Container[str] = (),
    ) -> None:
        """In their order, since someone else may yet use up a budget. The `unbudgeted` go last,
        and together.

        A pod that has gone, finished or begun to terminate by itself is passed over.
        """
        stamp = Stamp(version=1, attempt=secrets.token_hex(4))
        every = {pod.metadata.uid: _Victim(pod, cause, stamp) for pod, cause in victims}
        if busy := every.keys() & self._in_flight:
            raise KubeError(f"pod {every[min(busy)].pod.metadata.key} is being evicted already")
        self._in_flight |= every.keys()
        try:
            try:
                await self._carry_out(list(every.values()), on_evicted, unbudgeted)
            except KubeError:
                await self._undo(every.values())
                raise
            await self._undo(every.values())
        finally:
            self._in_flight -= every.keys()

    def pod_changed(self, pod: Pod) -> None:
        metadata = pod.metadata
        stamp = None if metadata.deletion_timestamp else stamp_of(metadata)
        if stamp is None:
            self._stamped.pop(metadata.uid, None)
        elif metadata.uid not in self._stamped or self._stamped[metadata.uid][1] != stamp:
            self._stamped[metadata.uid] = metadata, stamp, time.monotonic()

    def pod_gone(self, key: str) -> None:
        """To a watch of unfinished pods, so is one that has finished. Its Job must hear of that."""
        for uid, (pod, stamp, _) in self._stamped.items():
            if pod.key == key:
                self._stamped[uid] = pod, stamp, time.monotonic() - ABANDONED_SECONDS

    async def run(self) -> None:
        """Undo the evictions that were begun and never made."""
        while True:
            await asyncio.sleep(REPAIR_SECONDS)
            for uid, seen in list(self._stamped.items()):
                pod, stamp, since = seen
                is_due = time.monotonic() - since >= ABANDONED_SECONDS
                if not is_due or uid in self._in_flight or self._why_closed():
                    continue
                repaired = await self._repair(pod, stamp)
                if self._stamped.get(uid) is seen:
                    del self._stamped[uid]
                    if not repaired:
                        self._stamped[uid] = pod, stamp, time.monotonic()

    async def _carry_out(
        self, victims: list[_Victim], on_evicted: Callable[[Pod], None], unbudgeted: Container[str]
    ) -> None:
        async def evict_one(victim: _Victim) -> bool:
            if evicted := await self._evict_one(victim):
                self._announce(victim)
                on_evicted(victim.pod)
            return evicted

        victims = await _passing(victims, lambda it: self._request(it.pod.metadata, dry_run=True))
        victims = await _passing(victims, self._stamp)
        records = [partial(self._record, some) for some in _by_namespace(victims)]
        await _passing([*records, partial(self._record_claims, victims)], call)
        for victim in (it for it in victims if it.pod.metadata.uid not in unbudgeted):
            await evict_one(victim)
        await _passing([it for it in victims if it.pod.metadata.uid in unbudgeted], evict_one)

    async def _request(self, pod: Metadata, *, dry_run: bool = False) -> bool:
        """False if it has gone by itself."""
        self._require_open()
        try:
            await evict(self._api, pod, dry_run=dry_run)
        except ApiError as error:
            # A conflict is with a later pod of its name, or with a write to its budget.
            if error.status not in (404, 409) or await read_pod(self._api, pod):
                raise
            return False
        return True

    async def _stamp(self, victim: _Victim) -> bool:
        """False if it is going by itself."""

        async def change_for(live: TrackedPod) -> Json | None:
            if live.finished or live.metadata.deletion_timestamp:
                return None
            job = await find_job(self._api, live.metadata) if live.is_tracked else None
            untracked = job is not None and not job.has_own_terms
            if earlier := stamp_of(live.metadata):
                victim.superseded.add(earlier.record_key(live.metadata))
                untracked |= earlier.untracked and not live.is_tracked
            self._require_open()
            victim.stamp = Stamp(version=1, attempt=victim.stamp.attempt, untracked=untracked)
            victim.touched = True
            return stamping(victim.stamp)

        try:
            victim.touched = await edit_metadata(self._api, victim.pod.metadata, change_for)
        except ApiError as error:
            # A policy against edits must not make a pod immune. Only a Job depends on the stamp.
            at_stake = victim.stamp.untracked if victim.touched else job_owner(victim.pod.metadata)
            if at_stake or not _is_refusal(error):
                raise
            log.warning("victim not stamped", pod=victim.pod.metadata.key, error=str(error))
            victim.touched = True
        return victim.touched

    async def _record(self, victims: list[_Victim]) -> bool:
        """Of one namespace."""
        self._require_open()
        now, first = datetime.now(UTC), victims[0].pod.metadata
        records = {it.record_key: record_of(it.pod, it.cause, now, it.claim_key) for it in victims}
        superseded = {key for it in victims for key in it.superseded}
        try:
            try:
                await add_records(self._api, first.namespace, records, superseded)
            except KubeError as error:
                if _is_refusal(error):
                    raise
                await add_records(self._api, first.namespace, records, superseded)
        except KubeError as error:
            message = f"{len(victims)} eviction(s) will be missing from gpuslice history: {error}"
            if self._events:
                self._events.warn("Pod", first, "HistoryNotWritten", message)
            else:
                log.warning(message, pod=first.key)
            return False
        return True

    async def _record_claims(self, victims: list[_Victim]) -> bool:
        """In the claimant's namespace, so that only a reader of both learns its name."""
        if one := next((it for it in victims if it.own_cause.for_namespace), None):
            self._require_open()
            claim = {one.claim_key: claim_of(one.cause, datetime.now(UTC))}
            try:
                await add_records(self._api, one.own_cause.for_namespace, claim)
            except KubeError as error:
                log.warning("claimant not recorded", pod=one.cause.for_pod, error=str(error))
        return True

    async def _evict_one(self, victim: _Victim) -> bool:
        try:
            evicted = await self._request(victim.pod.metadata)
        except KubeError as error:
            if not _may_have_landed(error):
                raise
            # It may land even later, so it is for the repair to undo.
            victim.touched = False
            live = await read_pod(self._api, victim.pod.metadata)
            if live and not live.metadata.deletion_timestamp:
                raise
            return True
        victim.touched = not evicted
        return evicted

    def _announce(self, victim: _Victim) -> None:
        if self._events:
            reason = victim.cause.reason
            tell = self._events.warn if reason in _WARNINGS else self._events.note
            tell("Pod", victim.pod.metadata, reason.value, sentence_of(victim.own_cause))

    async def _undo(self, victims: Iterable[_Victim]) -> None:
        """Even when closed: it takes back only our own writes. What fails is left to the repair."""

        async def unstamp(victim: _Victim) -> bool:
            return await self._unstamp(victim.pod.metadata, victim.stamp)

        for some in _by_namespace(it for it in victims if it.touched):
            keys = [key for it in some for key in (it.record_key, *it.superseded)]
            if await self._forget(some[0].pod.metadata.namespace, keys):
                await _passing(some, unstamp)

    async def _repair(self, pod: Metadata, stamp: Stamp) -> bool:
        try:
            live = await read_pod(self._api, pod)
        except KubeError as error:
            log.warning("eviction not undone", pod=pod.key, error=str(error))
            return False
        if live is None or unstamping(live.metadata, stamp.attempt) is None:
            return True
        log.info("undoing an eviction that was broken off", pod=pod.key)
        forgotten = await self._forget(pod.namespace, [stamp.record_key(pod)])
        return forgotten and await self._unstamp(pod, stamp)

    async def _forget(self, namespace: str, keys: list[str]) -> bool:
        """False if it is worth trying again, for which the stamps must stay."""
        try:
            await remove_records(self._api, namespace, keys)
        except KubeError as error:
            log.warning("history not corrected", namespace=namespace, error=str(error))
            return _is_refusal(error)
        return True

    async def _unstamp(self, pod: Metadata, stamp: Stamp) -> bool:
        async def change_for(live: TrackedPod) -> Json | None:
            return unstamping(live.metadata, stamp.attempt)

        try:
            await edit_metadata(self._api, pod, change_for)
        except KubeError as error:
            log.warning("eviction not undone", pod=pod.key, error=str(error))
            return False
        return True

    def _require_open(self) -> None:
        if reason := self._why_closed():
            raise KubeError(reason)


async def _passing(items: Sequence[T], step: Callable[[T], Awaitable[bool]]) -> list[T]:
    """Those for which the step is true. After an error none is begun, and those begun end first."""
    waiting, passed, errors = iter(enumerate(items)), set[int](), list[KubeError]()

    async def work() -> None:
        for index, item in waiting:
            if errors:
                return
            try:
                if await step(item):
                    passed.add(index)
            except KubeError as error:
                errors.append(error)

    await asyncio.gather(*(work() for _ in items[:AT_ONCE]))
    if errors:
        raise errors[0]
    return [items[index] for index in sorted(passed)]


def _by_namespace(victims: Iterable[_Victim]) -> list[list[_Victim]]:
    groups = defaultdict[str, list[_Victim]](list)
    for victim in victims:
        groups[victim.pod.metadata.namespace].append(victim)
    return list(groups.values())


def _is_refusal(error: KubeError) -> bool:
    """By RBAC, a quota, a policy or a webhook, which would answer the same again."""
    return isinstance(error, ApiError) and error.status in (400, 403, 422)


def _may_have_landed(error: KubeError) -> bool:
    """A plain 500 is the answer for a pod that has two disruption budgets."""
    if isinstance(error, ApiError):
        return error.status > HTTPStatus.INTERNAL_SERVER_ERROR
    return isinstance(error, UnreachableError)
