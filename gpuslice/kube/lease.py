"""Leader election by Lease.

The official client's cannot interrupt a hung renewal, and never releases the lease on exit.
Expiry is timed on our own clock from when the lease last changed, so clocks need not agree.
"""

import asyncio
import contextlib
import secrets
import socket
import time
from collections.abc import Callable, Coroutine
from datetime import UTC, datetime
from typing import Any

import msgspec
import structlog

from gpuslice.kube.api import Api, ApiError, Json, KubeError
from gpuslice.kube.objects import Fields, KubeObject
from gpuslice.kube.resources import LEASES
from gpuslice.kube.salvage import decode_object

LEASE_SECONDS = 10
# A leader that cannot renew stops this long after its last renewal, well before anyone takes over.
RENEW_DEADLINE_SECONDS = 7.0
RETRY_SECONDS = 2.0

log = structlog.get_logger()


class LeaseSpec(Fields):
    holder_identity: str = ""
    lease_duration_seconds: int = LEASE_SECONDS
    acquire_time: str | None = None
    renew_time: str | None = None
    lease_transitions: int = 0


class Lease(KubeObject):
    spec: LeaseSpec = msgspec.field(default_factory=LeaseSpec)


async def read_lease(api: Api, namespace: str, name: str) -> Lease | None:
    body = await api.find(LEASES, name, namespace)
    return None if body is None else _decode(body)


def _decode(body: bytes) -> Lease:
    return decode_object(body, Lease)


class Election:
    def __init__(self, api: Api, namespace: str, name: str) -> None:
        self._api = api
        self._namespace = namespace
        self._name = name
        self._identity = f"{socket.gethostname()}_{secrets.token_hex(4)}"
        self._seen_version = ""
        self._seen_at = 0.0
        self._problem: str | None = "the Lease has not been read yet"

    def why_unable(self) -> str | None:
        """What would keep this replica from leading if its turn came."""
        return self._problem

    async def run(self, lead: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Run `lead` whenever we hold the lease, and cancel it whenever we may not."""
        try:
            while True:
                asked_at = time.monotonic()
                if await self._claim():
                    log.info("leading", lease=self._name)
                    await self._lead(lead, asked_at)
                    log.warning("no longer leading", lease=self._name)
                await asyncio.sleep(RETRY_SECONDS)
        finally:
            with contextlib.suppress(KubeError, TimeoutError):
                async with asyncio.timeout(RETRY_SECONDS):
                    await self._release()

    async def _lead(self, lead: Callable[[], Coroutine[Any, Any, None]], since: float) -> None:
        tasks = [asyncio.create_task(lead()), asyncio.create_task(self._keep_renewing(since))]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
        done.pop().result()

    async def _keep_renewing(self, renewed_at: float) -> None:
        with contextlib.suppress(TimeoutError):
            while True:
                async with asyncio.timeout(renewed_at + RENEW_DEADLINE_SECONDS - time.monotonic()):
                    await asyncio.sleep(RETRY_SECONDS)
                    asked_at = time.monotonic()
                    if await self._claim():
                        renewed_at = asked_at

    async def _claim(self) -> bool:
        try:
            stored = await self._api.find(LEASES, self._name, self._namespace)
            is_free = not (stored and self._held_by_another(_decode(stored)))
            if is_free:
                await self._write(stored, self._identity)
        except KubeError as error:
            if not (isinstance(error, ApiError) and error.status == 409):
                log.warning("cannot claim the lease", lease=self._name, error=str(error))
                self._problem = f"cannot claim the Lease {self._name}: {error}"
            return False
        self._problem = None
        return is_free

    def _held_by_another(self, lease: Lease) -> bool:
        if lease.metadata.resource_version != self._seen_version:
            self._seen_version, self._seen_at = lease.metadata.resource_version, time.monotonic()
        live = time.monotonic() < self._seen_at + lease.spec.lease_duration_seconds
        return live and lease.spec.holder_identity not in ("", self._identity)

    async def _release(self) -> None:
        stored = await self._api.find(LEASES, self._name, self._namespace)
        if stored and _decode(stored).spec.holder_identity == self._identity:
            await self._write(stored, "")

    async def _write(self, stored: bytes | None, holder: str) -> None:
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        old = _decode(stored).spec if stored else LeaseSpec()
        takes_over = holder not in ("", old.holder_identity)
        spec = LeaseSpec(
            holder_identity=holder,
            acquire_time=now if takes_over else old.acquire_time,
            renew_time=now,
            lease_transitions=old.lease_transitions + takes_over,
        )
        # An update replaces the whole object, so all that we do not know goes back as it came.
        body: Json = msgspec.json.decode(stored) if stored else {"metadata": {"name": self._name}}
        body["spec"] = body.get("spec", {}) | msgspec.to_builtins(spec)
        if stored:
            await self._api.replace(LEASES, self._name, body, self._namespace)
        else:
            await self._api.create(LEASES, body, self._namespace)
