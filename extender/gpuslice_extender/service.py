"""The extender, assembled."""

import asyncio
import socket
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from prometheus_client import REGISTRY
from starlette.applications import Starlette

from gpuslice.domain.errors import UserError
from gpuslice.kube.api import Api
from gpuslice.kube.events import EventRecorder
from gpuslice.kube.feed import metadata_of
from gpuslice.kube.metrics_access import MetricsGuard
from gpuslice.runtime import clock
from gpuslice.runtime.address import Address
from gpuslice.runtime.http import create_app, is_guarded, serve
from gpuslice.runtime.process import Job, run_together
from gpuslice.scheduling.actions import (
    Action,
    Announce,
    Bind,
    Clear,
    Dismiss,
    Evict,
    Keep,
    MakeRoom,
    MarkReplacement,
    Overtake,
    RefuseMove,
    Report,
    Settle,
    StopExcess,
    Wake,
    WarnIdle,
)
from gpuslice.scheduling.patience import Patience
from gpuslice.scheduling.placer import Placer
from gpuslice.scheduling.scheduler import Scheduler
from gpuslice_extender import metrics
from gpuslice_extender.autoscaling.service import Autoscaling
from gpuslice_extender.binder import Binder
from gpuslice_extender.cluster_view import ClusterView
from gpuslice_extender.eviction import Executor
from gpuslice_extender.idle import mark_replacement, warn_owner
from gpuslice_extender.leadership import Leadership
from gpuslice_extender.past_use import PastUseKeeper
from gpuslice_extender.routes import add_routes
from gpuslice_extender.wakeups import announce, clear, wake

TICK_SECONDS = 0.1
MAX_REQUESTS_AT_ONCE = 20


@dataclass(frozen=True, kw_only=True)
class ExtenderSettings:
    listen: Address
    # Holds tls.crt, tls.key and the ca.crt that signs the scheduler's certificate.
    tls_dir: Path | None = None
    probe_listen: Address | None = None
    # For `probe_listen`. `listen` is on loopback, or demands a certificate.
    metrics_auth: bool | None = None
    scheduler_lease: tuple[str, str] | None = None
    scheduler_host: str | None = None
    patience: Patience = field(default_factory=Patience)
    autoscaler: bool = False
    dedicated: bool = False

    def __post_init__(self) -> None:
        if not (self.tls_dir or self.listen.is_loopback):
            raise UserError(
                f"anyone who reaches {self.listen} could bind pods; listen on 127.0.0.1, "
                "or pass --tls-dir to demand client certificates"
            )


class Extender:
    def __init__(self, api: Api, placer: Placer, settings: ExtenderSettings) -> None:
        self._settings = settings
        self._api = api
        self._scheduler = scheduler = Scheduler(
            placer, patience=settings.patience, dedicated=settings.dedicated
        )
        self._events = events = EventRecorder(api, "gpuslice-extender")
        self._executor = Executor(api, scheduler, events, self._why_closed)
        self._autoscaling = Autoscaling(
            api,
            scheduler,
            events,
            self._executor,
            self._why_closed,
            settings.scheduler_lease,
            enabled=settings.autoscaler,
        )
        home = settings.scheduler_lease[0] if settings.scheduler_lease else api.namespace
        past_use = PastUseKeeper(api, scheduler, events, home, settings.patience.half_life)
        self._view = ClusterView(
            api, scheduler, events, self._autoscaling, self._executor, past_use
        )
        self._binder = Binder(api, scheduler, self._why_closed)
        self._tick_due = asyncio.Event()
        self._requests = asyncio.Semaphore(MAX_REQUESTS_AT_ONCE)
        self._leadership = None
        if settings.scheduler_lease:
            host = settings.scheduler_host or socket.gethostname()
            self._leadership = Leadership(api, settings.scheduler_lease, host, self._view.catch_up)

    async def run(self) -> None:
        collector = metrics.SchedulerCollector(self._scheduler, lambda: not self._why_closed())
        REGISTRY.register(collector)
        # A standby is ready too, or a rollout would never finish.
        ready = [self._view.why_stale, *([self._leadership.why_unable] if self._leadership else [])]
        app = create_app(ready)
        add_routes(app, self._scheduler, self._view, self._binder, self._why_closed)
        jobs: list[Job] = [self._serve(app), self._events.run(), self._tick()]
        jobs += [self._view.run(self._why_closed), self._autoscaling.run()]
        jobs.append(self._executor.evictor.run())
        if probes := self._settings.probe_listen:
            guarded = is_guarded(probes, self._settings.metrics_auth)
            guard = MetricsGuard(self._api) if guarded else None
            jobs.append(serve(create_app(ready, metrics_guard=guard), probes))
        if self._leadership:
            jobs.append(self._leadership.run())
        try:
            await run_together(*jobs)
        finally:
            REGISTRY.unregister(collector)

    async def _serve(self, app: Starlette) -> None:
        if self._settings.tls_dir is None:
            await serve(app, self._settings.listen)
            return
        # Its library takes 8 MB, and the chart's extender has no need of it.
        from gpuslice.runtime.certificates import MountedCertificate, server_context

        context = server_context()
        certificate = MountedCertificate(self._settings.tls_dir, context, verify_clients=True)
        await run_together(serve(app, self._settings.listen, context), certificate.run())

    def _why_closed(self) -> str | None:
        if not self._view.synced:
            return "gpuslice is not ready: it is still listing pods, nodes and Devices"
        return self._leadership.why_closed() if self._leadership else None

    async def _tick(self) -> None:
        try:
            async with asyncio.TaskGroup() as actions:
                while True:
                    with suppress(TimeoutError):
                        async with asyncio.timeout(TICK_SECONDS):
                            await self._tick_due.wait()
                    self._tick_due.clear()
                    leading = not self._why_closed()
                    for action in self._scheduler.tick(clock.now(), leading=leading):
                        actions.create_task(self._carry_out(action))
        finally:
            self._binder.dismiss_all()

    async def _carry_out(self, action: Action) -> None:
        match action:
            case MakeRoom(pod):
                await self._executor.make_room(pod)
                self._tick_due.set()  # The next claim need not wait.
            case Evict(plan):
                await self._executor.move_on_request(plan)
            case StopExcess(node):
                await self._executor.stop_excess(node)
            case WarnIdle():
                async with self._requests:
                    if not await warn_owner(self._api, self._events, action):
                        self._scheduler.room.not_warned(action)
            case MarkReplacement():
                async with self._requests:
                    await mark_replacement(self._api, action)
            case RefuseMove():
                await self._executor.refuse(action)
            case Keep(node):
                await self._executor.kept_room.write(node)
            case Settle(pod):
                async with self._requests:
                    await self._binder.settle(pod)
            case Wake():
                async with self._requests:
                    await wake(self._api, self._scheduler, action)
            case Announce():
                async with self._requests:
                    await announce(self._api, action)
            case Clear():
                async with self._requests:
                    await clear(self._api, action)
            case Bind():
                await self._binder.bind_member(action)
            case Overtake(pod, node):
                is_bound = await self._binder.overtake(action)
                (metrics.BINDS if is_bound else metrics.FAILED_BINDS).inc()
                if is_bound:
                    message = f"Assigned to {node} ahead of waiting pods that do not fit"
                    self._events.note("Pod", metadata_of(pod), "Scheduled", message)
            case Dismiss():
                self._binder.dismiss(action)
            case Report(pod, bound, "", note):
                metrics.BOUND_TURNS.inc()
                message = f"binding {bound} member(s) of its gang together"
                message += note and f", though {note}"
                self._events.note("Pod", metadata_of(pod), "GangScheduled", message)
            case Report(pod, _, failure):
                metrics.FAILED_TURNS.inc()
                self._events.warn("Pod", metadata_of(pod), "GangTurnFailed", failure)
