"""The extender, assembled."""

import asyncio
import socket
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path

from fastapi import FastAPI
from prometheus_client import REGISTRY

from gpuslice.domain.errors import UserError
from gpuslice.kube.api import Api
from gpuslice.kube.events import EventRecorder
from gpuslice.runtime.address import Address
from gpuslice.runtime.certificates import MountedCertificate, server_context
from gpuslice.runtime.http import create_app, serve
from gpuslice.runtime.process import Job, run_together
from gpuslice.scheduling.ledger import Ledger
from gpuslice.scheduling.placer import Placer
from gpuslice_extender.binder import Binder
from gpuslice_extender.cluster_view import ClusterView
from gpuslice_extender.leadership import Leadership
from gpuslice_extender.metrics import LedgerCollector
from gpuslice_extender.preemption.nominations import Nominations
from gpuslice_extender.preemption.preemptor import Preemptor
from gpuslice_extender.routes import add_routes
from gpuslice_extender.verbs import Verbs
from gpuslice_extender.waker import Waker

TICK_SECONDS = 0.5


@dataclass(frozen=True, kw_only=True)
class ExtenderSettings:
    listen: Address
    # Holds tls.crt, tls.key and the ca.crt that signs the scheduler's certificate.
    tls_dir: Path | None = None
    probe_listen: Address | None = None
    scheduler_lease: tuple[str, str] | None = None
    scheduler_host: str | None = None

    def __post_init__(self) -> None:
        if not (self.tls_dir or self.listen.is_loopback):
            raise UserError(
                f"anyone who reaches {self.listen} could bind pods; listen on 127.0.0.1, "
                "or pass --tls-dir to demand client certificates"
            )


class Extender:
    def __init__(self, api: Api, placer: Placer, settings: ExtenderSettings) -> None:
        self._settings = settings
        self._ledger = ledger = Ledger(placer)
        self._events = events = EventRecorder(api, "gpuslice-extender")
        self._waker = waker = Waker(api, ledger)
        self._nominations = nominations = Nominations(ledger, waker)
        self._view = ClusterView(api, ledger, waker, nominations, events)
        self._binder = Binder(api, ledger, nominations, self._why_closed)
        self._preemptor = Preemptor(api, ledger, nominations, events, self._why_closed)
        self._verbs = Verbs(ledger, waker, self._binder, nominations, self._preemptor)
        self._leadership = None
        if settings.scheduler_lease:
            host = settings.scheduler_host or socket.gethostname()
            self._leadership = Leadership(api, settings.scheduler_lease, host, self._view.catch_up)

    async def run(self) -> None:
        collector = LedgerCollector(
            self._ledger, lambda: len(self._waker), lambda: not self._why_closed()
        )
        REGISTRY.register(collector)
        # A standby is ready too, or a rollout would never finish.
        ready = [self._view.why_stale, *([self._leadership.why_unable] if self._leadership else [])]
        app = create_app(ready)
        add_routes(app, self._verbs, self._binder, self._preemptor, self._why_closed)
        jobs: list[Job] = [
            self._serve(app),
            self._view.run(),
            self._events.run(),
            _repeat(self._expire_and_wake),
            _repeat(self._binder.settle),
            _repeat(self._preemptor.evict_for_refused_pods),
        ]
        if self._settings.probe_listen:
            jobs.append(serve(create_app(ready), self._settings.probe_listen))
        if self._leadership:
            jobs.append(self._leadership.run())
        try:
            await run_together(*jobs)
        finally:
            REGISTRY.unregister(collector)

    async def _serve(self, app: FastAPI) -> None:
        if self._settings.tls_dir is None:
            await serve(app, self._settings.listen)
            return
        context = server_context()
        certificate = MountedCertificate(self._settings.tls_dir, context, verify_clients=True)
        await run_together(serve(app, self._settings.listen, context), certificate.run())

    def _why_closed(self) -> str | None:
        if not self._view.synced:
            return "gpuslice is not ready: it is still listing pods, nodes and Devices"
        return self._leadership.why_closed() if self._leadership else None

    async def _expire_and_wake(self) -> None:
        self._ledger.expire_holds(time.monotonic())
        self._nominations.expire(time.monotonic())
        if not self._why_closed():
            await self._waker.wake_those_that_fit()


async def _repeat(chore: Callable[[], Awaitable[None]]) -> None:
    while True:
        await asyncio.sleep(TICK_SECONDS)
        await chore()
