"""The node agent, put together."""

import asyncio
from contextlib import suppress
from functools import partial

from gpuslice.kube.api import Api
from gpuslice.kube.events import EventRecorder
from gpuslice.kube.metrics_access import MetricsGuard
from gpuslice.runtime.http import create_app, is_guarded, serve
from gpuslice.runtime.process import Job, run_together
from gpuslice_nodeagent.handover.controller import HandOverController
from gpuslice_nodeagent.hardware.backend import BackendError, GpuBackend
from gpuslice_nodeagent.hardware.conditions import ConditionsFile
from gpuslice_nodeagent.hardware.nvml import NvmlBackend
from gpuslice_nodeagent.hardware.processes import NvmlProcesses, ProcessSource, SimulatedProcesses
from gpuslice_nodeagent.hardware.simulated import SimulatedBackend
from gpuslice_nodeagent.hardware.unified_memory import with_size
from gpuslice_nodeagent.host.driver import DriverLoader
from gpuslice_nodeagent.host.root import HostError, Root
from gpuslice_nodeagent.host.selinux import share_with_containers
from gpuslice_nodeagent.inventory.conflicts import PluginConflicts
from gpuslice_nodeagent.inventory.dra import DraConflicts
from gpuslice_nodeagent.inventory.monitor import Monitor
from gpuslice_nodeagent.inventory.pod_events import warn_affected_pods
from gpuslice_nodeagent.inventory.publisher import Publisher
from gpuslice_nodeagent.isolation.directories import remove_orphans
from gpuslice_nodeagent.isolation.driver import DriverLimits
from gpuslice_nodeagent.isolation.enforcement import Announcer
from gpuslice_nodeagent.isolation.evidence import Evidence
from gpuslice_nodeagent.isolation.limiter import Limiter
from gpuslice_nodeagent.isolation.manager import IsolationManager, provider_of
from gpuslice_nodeagent.isolation.means import Means
from gpuslice_nodeagent.isolation.mps import MpsSlices
from gpuslice_nodeagent.isolation.throttle import throttle_opportunists
from gpuslice_nodeagent.kubelet.manager import PluginManager
from gpuslice_nodeagent.kubelet.paths import KubeletPaths
from gpuslice_nodeagent.metering.meter import Meter
from gpuslice_nodeagent.metering.overuse import OveruseWatch
from gpuslice_nodeagent.metering.use_report import report_use
from gpuslice_nodeagent.node.own_node import OwnNode
from gpuslice_nodeagent.node.state import make_directory
from gpuslice_nodeagent.pods.watch import NodePods
from gpuslice_nodeagent.settings.agent import AgentSettings
from gpuslice_nodeagent.settings.isolation import DRIVER, MPS, NONE
from gpuslice_nodeagent.sharing.manager import SharingManager
from gpuslice_nodeagent.slices.device_plugin import SlicePlugin
from gpuslice_nodeagent.slices.prepare import Preparer
from gpuslice_nodeagent.tokens.governor import Governor
from gpuslice_nodeagent.tokens.plugin import TokenPlugin

SOCKET_NAME = "gpuslice.sock"
_TOKEN_SOCKET_NAME = "gpuslice-tokens.sock"


async def run_agent(api: Api, settings: AgentSettings) -> None:
    """Run until cancelled. Several agents can share a process."""
    agent = _Agent(api, settings)
    jobs: list[Job] = [agent.run()]
    if settings.listen is not None:
        guard = MetricsGuard(api) if is_guarded(settings.listen, settings.metrics.auth) else None
        app = create_app(ready=[agent.why_unready], live=[agent.why_stuck], metrics_guard=guard)
        jobs.append(serve(app, settings.listen))
    await run_together(*jobs)


class _Agent:
    def __init__(self, api: Api, settings: AgentSettings) -> None:
        self._api = api
        self._settings = settings
        self._host = Root(settings.host_root.absolute()) if settings.host_root else None
        self._loader = DriverLoader(self._host) if self._host and not settings.simulate else None
        self._backend = _backend(settings)
        self._monitor = Monitor(self._backend, settings)
        self._monitor.amend("size", partial(with_size, settings.unified_memory_bytes))
        self._monitor.amend("overcommit", settings.overcommit.applied_to)
        self._dra = DraConflicts(api, settings, self._monitor)
        self._node = OwnNode(api, settings.node_name)
        self._publisher = Publisher(api, self._node, self._monitor)
        self._not_started: str | None = "it is starting"
        self._checks = [self._publisher.why_unpublished]

    def why_stuck(self) -> str | None:
        outdated = self._loader.why_outdated() if self._loader else None
        return self._monitor.watchdog.why_hung() or outdated

    def why_unready(self) -> str | None:
        problems = (self._not_started, self._monitor.inventory.attachment.problem)
        return next(filter(None, (*problems, *(check() for check in self._checks))), None)

    async def run(self) -> None:
        try:
            await self._open_driver()
            await self._dra.start()
            await self._monitor.scan()
            if self._settings.kubelet_dir is None:
                await self._work()
            else:
                await self._serve_kubelet(KubeletPaths(self._settings.kubelet_dir.absolute()))
        finally:
            self._monitor.watchdog.when_idle(self._backend.close)

    async def _work(self, *jobs: Job) -> None:
        self._not_started = None
        always = self._monitor.run(), self._node.run(), self._publisher.run(), self._dra.run()
        await run_together(*always, *jobs)

    async def _open_driver(self) -> None:
        """On a new node the driver comes minutes after us. Meanwhile the Device says so."""
        if await self._try_driver():
            return
        publishing = asyncio.create_task(run_together(self._node.run(), self._publisher.run()))
        try:
            while not await self._try_driver():  # noqa: ASYNC110
                await asyncio.sleep(self._settings.scan_seconds)
        finally:
            publishing.cancel()
            await asyncio.wait([publishing])
        self._monitor.withhold("driver", {})
        self._monitor.report("driver", [])

    async def _try_driver(self) -> bool:
        try:
            if self._loader:
                await self._monitor.watchdog.call(self._loader.load)
            await self._monitor.watchdog.call(self._backend.open)
        except (BackendError, HostError) as error:
            # Without the host's root, only a new container could have a driver that this lacks.
            if self._loader is None:
                raise
            self._not_started = str(error)
            known = (gpu.uuid for gpu in self._monitor.inventory.gpus)
            self._monitor.withhold("driver", dict.fromkeys(known, "the driver is not ready"))
            self._monitor.report("driver", [str(error)])
            return False
        return True

    async def _serve_kubelet(self, paths: KubeletPaths) -> None:
        api, settings, monitor = self._api, self._settings, self._monitor
        self._label_state()
        pods = NodePods(api, settings.node_name)
        events = EventRecorder(api, "gpuslice-agent")
        plugins = PluginManager(settings, paths)
        conflicts = PluginConflicts(monitor, plugins, pods)
        conflicts.refresh()
        hand_over = HandOverController(settings, paths, monitor)
        sharing = SharingManager(
            api,
            settings,
            mig=self._backend.mig,
            monitor=monitor,
            node=self._node,
            pods=pods,
            plugins=plugins,
            events=events,
            hand_over=hand_over,
        )
        await sharing.start()
        await hand_over.refresh()
        isolation, limiter, means, limits = await self._start_limits(pods, plugins, events)
        preparer = Preparer(monitor, pods, hand_over, isolation, limiter)
        slices = SlicePlugin(settings, paths, monitor, pods, preparer)
        self._checks += [means.why_unsettled, plugins.why_unregistered, pods.why_stale]

        async def serve_slices() -> None:
            await means.settled.wait()
            await plugins.serve(slices, SOCKET_NAME)

        work = self._work(
            pods.run(),
            events.run(),
            conflicts.run(),
            hand_over.run(),
            plugins.remove_stale_resources(api, self._node),
            serve_slices(),
            *limits,
            warn_affected_pods(monitor, pods, events),
            # The slices' one MPS daemon has every card, and giving one up would end its clients.
            sharing.watch_only() if settings.isolation.provider == MPS else sharing.run(),
        )
        await plugins.with_graceful_shutdown(api, self._node, work)

    async def _start_limits(
        self, pods: NodePods, plugins: PluginManager, events: EventRecorder
    ) -> tuple[IsolationManager, Limiter, Means, list[Job]]:
        """Isolation, metering and tokens. Before the Device is first published."""
        api, settings, monitor = self._api, self._settings, self._monitor
        state, provider = settings.state_path, settings.isolation.provider
        assert state is not None  # An agent that serves a kubelet has one.
        directory, mps = state / "containers", MpsSlices(state)
        meter = Meter(settings, plugins.paths, monitor, pods, _process_source(settings))
        driver = DriverLimits(monitor, settings.metering)
        means = Means(settings, state, pods, driver, mps)
        await means.prepare()
        await meter.prepare()
        isolation = IsolationManager(settings.isolation, means.chosen, directory, {DRIVER: driver})
        limiter = Limiter(settings, monitor, isolation, driver)
        evidence = Evidence(driver, settings.metering.proc_root)
        overuse = OveruseWatch(monitor, events, settings.metering, lambda: limiter.bursts)
        jobs: list[Job] = [
            meter.run(),
            report_use(api, settings, meter.readings, self._publisher.why_unpublished),
            throttle_opportunists(meter.readings, directory),
            mps.run(monitor, meter, pods, in_use=provider == MPS),
            remove_orphans(directory, pods),
            means.run(),
            driver.run(),
            Announcer(api, monitor, meter, means.chosen, evidence, limiter).run(),
            overuse.run(meter, pods, lambda entry: provider_of(entry) != NONE),
        ]
        if (tokens := settings.tokens).count:
            governor = Governor(tokens, meter.readings, directory, settings.metering.cgroup_root)
            plugin = TokenPlugin(tokens, plugins.paths, pods, governor, settings.identify_seconds)
            jobs += [governor.run(), plugins.serve(plugin, _TOKEN_SOCKET_NAME)]
        return isolation, limiter, means, jobs

    def _label_state(self) -> None:
        if self._host and (state := self._settings.state_path):
            # Whoever saves a file there reports a directory that cannot be made.
            with suppress(OSError):
                make_directory(state)
            try:
                share_with_containers(self._host, state)
            except HostError as error:
                self._monitor.report("selinux", [str(error)])


def _backend(settings: AgentSettings) -> GpuBackend:
    if settings.simulate is None:
        return NvmlBackend()
    return SimulatedBackend(
        settings.node_name, settings.simulate, settings.simulate_conditions, settings.state_path
    )


def _process_source(settings: AgentSettings) -> ProcessSource:
    if settings.simulate is None:
        return NvmlProcesses()
    return SimulatedProcesses(ConditionsFile(settings.simulate_conditions))
