"""Follow kube-scheduler's leader election, so that only one extender binds or evicts.

An extender acts for at most `TRUST_SECONDS` after it last read that its scheduler leads, and a bind
lands within the bind timeout of being sent. A new leader waits out both and then lists every pod,
so it knows of all that its predecessor bound.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable

import structlog

from gpuslice.kube.api import Api, KubeError
from gpuslice.kube.lease import read_lease
from gpuslice_extender.binder import BIND_TIMEOUT_SECONDS

POLL_SECONDS = 0.5
TRUST_SECONDS = 3.0
HANDOVER_SECONDS = TRUST_SECONDS + BIND_TIMEOUT_SECONDS + 1

log = structlog.get_logger()


class Leadership:
    def __init__(
        self, api: Api, lease: tuple[str, str], host: str, catch_up: Callable[[], Awaitable[None]]
    ) -> None:
        self._api = api
        self._lease = lease
        self._host = host.lower()
        self._catch_up = catch_up
        # Tells one spell as leader from the next, even if we missed the time between them.
        self._term: object = None
        self._trusted_until = 0.0
        self._takeover: asyncio.Task[None] | None = None
        self._problem: str | None = None

    def why_unable(self) -> str | None:
        """What would keep this replica from leading if its turn came."""
        return self._problem

    def why_closed(self) -> str | None:
        if self._takeover is None:
            return "gpuslice is on standby: the scheduler beside this extender does not lead"
        if not self._takeover.done():
            return "gpuslice is not ready: it has just taken over, and is catching up"
        if time.monotonic() > self._trusted_until:
            return "gpuslice is not ready: it cannot confirm that its scheduler still leads"
        return None

    async def run(self) -> None:
        try:
            while True:
                await self._poll()
                await asyncio.sleep(POLL_SECONDS)
        finally:
            self._enter(None)

    async def _poll(self) -> None:
        asked_at = time.monotonic()
        try:
            lease = await read_lease(self._api, *self._lease)
        except KubeError as error:
            log.warning("cannot read the scheduler's lease", error=str(error))
            self._problem = f"cannot read the scheduler's Lease: {error}"
            return
        self._problem = None
        # kube-scheduler signs as "<host name>_<random>".
        if lease is None or lease.spec.holder_identity.rpartition("_")[0].lower() != self._host:
            self._enter(None)
            return
        spec = lease.spec
        self._enter((lease.metadata.uid, spec.holder_identity, spec.lease_transitions))
        self._trusted_until = asked_at + TRUST_SECONDS

    def _enter(self, term: object) -> None:
        if term == self._term:
            return
        if self._takeover:
            self._takeover.cancel()
        self._term = term
        self._takeover = None if term is None else asyncio.create_task(self._take_over())
        log.info("standing by" if term is None else "taking over")

    async def _take_over(self) -> None:
        await asyncio.sleep(HANDOVER_SECONDS)
        await self._catch_up()
        log.info("leading")
