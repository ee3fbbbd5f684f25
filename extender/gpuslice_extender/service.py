"""The extender, assembled."""

import asyncio
import time
from dataclasses import dataclass
from pathlib import Path

from fastapi import FastAPI

from gpuslice.domain.errors import UserError
from gpuslice.domain.ledger import Ledger
from gpuslice.domain.placer import Placer
from gpuslice.kube.api import Api
from gpuslice.kube.events import EventRecorder
from gpuslice.runtime.address import Address
from gpuslice.runtime.certificates import MountedCertificate, server_context
from gpuslice.runtime.http import create_app, serve
from gpuslice.runtime.process import run_together
from gpuslice_extender.binder import Binder
from gpuslice_extender.cluster_view import ClusterView
from gpuslice_extender.routes import add_routes
from gpuslice_extender.verbs import Verbs
from gpuslice_extender.waker import Waker

TICK_SECONDS = 0.5


@dataclass(frozen=True, kw_only=True)
class ExtenderSettings:
    listen: Address
    # Holds tls.crt, tls.key and the ca.crt that signs the scheduler's certificate.
    tls_dir: Path | None = None


class Extender:
    def __init__(self, api: Api, placer: Placer, settings: ExtenderSettings) -> None:
        self._settings = settings
        self._ledger = Ledger(placer)
        self._events = EventRecorder(api, "gpuslice-extender")
        self._waker = Waker(api, self._ledger)
        self._view = ClusterView(api, self._ledger, self._waker, self._events)
        self._binder = Binder(api, self._ledger, self._why_closed)
        self._verbs = Verbs(self._ledger, self._waker, self._binder)

    async def run(self) -> None:
        app = create_app(lambda: self._view.synced)
        add_routes(app, self._verbs, self._binder, self._why_closed)
        await run_together(
            self._serve(app),
            self._view.run(),
            self._events.run(),
            self._keep_waking(),
            self._keep_settling(),
        )

    async def _serve(self, app: FastAPI) -> None:
        listen, tls_dir = self._settings.listen, self._settings.tls_dir
        if tls_dir:
            context = server_context()
            certificate = MountedCertificate(tls_dir, context, verify_clients=True)
            await run_together(serve(app, listen, context), certificate.run())
        elif listen.is_loopback:
            await serve(app, listen)
        else:
            raise UserError(
                f"anyone who reaches {listen} could bind pods; listen on 127.0.0.1, "
                "or pass --tls-dir to demand client certificates"
            )

    def _why_closed(self) -> str | None:
        if not self._view.synced:
            return "gpuslice is not ready: it is still listing pods, nodes and Devices"
        return None

    async def _keep_waking(self) -> None:
        while True:
            await asyncio.sleep(TICK_SECONDS)
            self._ledger.expire_holds(time.monotonic())
            if not self._why_closed():
                await self._waker.wake_those_that_fit()

    async def _keep_settling(self) -> None:
        while True:
            await asyncio.sleep(TICK_SECONDS)
            await self._binder.settle()
