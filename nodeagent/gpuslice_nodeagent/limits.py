"""Isolation, metering and tokens, put together."""

from pathlib import Path

from gpuslice.domain.inventory import Mode
from gpuslice.kube.api import Api
from gpuslice.kube.events import EventRecorder
from gpuslice.runtime.process import Job, run_together
from gpuslice_nodeagent.hardware.conditions import Conditions
from gpuslice_nodeagent.hardware.processes import NvmlProcesses, ProcessSource, SimulatedProcesses
from gpuslice_nodeagent.inventory.monitor import Monitor
from gpuslice_nodeagent.isolation.directories import sweep
from gpuslice_nodeagent.isolation.disclosure import disclose_on_device, disclose_on_pods
from gpuslice_nodeagent.isolation.hami_core import HamiCore
from gpuslice_nodeagent.isolation.mps import MpsSlices
from gpuslice_nodeagent.isolation.outfitter import Outfitter, provider_of
from gpuslice_nodeagent.isolation.provider import Provider
from gpuslice_nodeagent.isolation.vgpu_manager import VgpuManager
from gpuslice_nodeagent.kubelet.offers import Offers
from gpuslice_nodeagent.metering.cgroups import is_unified
from gpuslice_nodeagent.metering.meter import Meter
from gpuslice_nodeagent.metering.overuse import police_memory
from gpuslice_nodeagent.mps.files import MpsError
from gpuslice_nodeagent.pods.watch import NodePods
from gpuslice_nodeagent.settings.agent import AgentSettings
from gpuslice_nodeagent.settings.isolation import HAMI_CORE, MPS, VGPU_MANAGER
from gpuslice_nodeagent.tokens.governor import Governor
from gpuslice_nodeagent.tokens.plugin import SOCKET_NAME, TokenPlugin


class Limits:
    def __init__(
        self,
        api: Api,
        settings: AgentSettings,
        *,
        monitor: Monitor,
        pods: NodePods,
        offers: Offers,
        events: EventRecorder,
    ) -> None:
        self._api = api
        self._settings = settings
        self._monitor = monitor
        self._pods = pods
        self._offers = offers
        self._events = events
        state = settings.state_path
        assert state is not None  # An agent that serves a kubelet has one.
        self._containers = state / "containers"
        self._mps = MpsSlices(state)
        self._meter = Meter(settings, offers.paths, monitor, pods, _process_source(settings))
        self.outfitter = Outfitter(settings.isolation, self._provider(state), self._containers)

    async def start(self) -> None:
        """Before the Device is first published."""
        await self._meter.prepare()
        disclose_on_device(self._monitor, self._meter, self._settings.isolation.provider)

    async def run(self) -> None:
        settings, readings = self._settings, self._meter.readings
        jobs: list[Job] = [
            self._meter.run(),
            self._steer_mps(),
            sweep(self._containers, self._pods),
            disclose_on_pods(self._api, self._meter),
            police_memory(self._api, readings, self._events, settings.metering),
        ]
        if (tokens := settings.tokens).count:
            governor = Governor(tokens, readings, self._containers, settings.metering.cgroup_root)
            plugin = TokenPlugin(
                tokens, self._offers.paths, self._pods, governor, settings.patience_seconds
            )
            jobs += [governor.run(), self._offers.serve(plugin, SOCKET_NAME)]
        await run_together(*jobs)

    def _provider(self, state: Path) -> Provider | None:
        isolation = self._settings.isolation
        if isolation.provider == HAMI_CORE:
            return HamiCore(isolation.library, state)
        if isolation.provider == VGPU_MANAGER:
            unified = is_unified(self._settings.metering.cgroup_root)
            return VgpuManager(isolation.library, state, cgroup_v2=unified)
        return self._mps if isolation.provider == MPS else None

    async def _steer_mps(self) -> None:
        """Runs under every provider, to stop a daemon that an earlier agent asked for."""
        in_use = self._settings.isolation.provider == MPS
        async for reading in self._meter.readings.follow():
            if not reading.at:
                continue
            sliced = {gpu.uuid for gpu in self._monitor.inventory.gpus if gpu.mode is Mode.SLICES}
            wanted = sliced & self._monitor.faultless if in_use else set()
            has_clients = any(
                provider_of(entry) == MPS and self._pods.may_be_live(entry.pod_uid)
                for entry in self._meter.checkpoint
            )
            try:
                held = set(self._mps.steer(wanted, has_clients=has_clients))
            except MpsError as error:
                self._monitor.report("mps-slices", [f"{error}; mend or remove that file"])
                continue
            self._monitor.report("mps-slices", [])
            # The daemon has its cards to itself, so one of ours must be in it and no other may.
            unusable = wanted - held if in_use else held
            reason = "the MPS daemon must restart, which waits for this node's MPS pods to end"
            self._monitor.withhold("mps-slices", dict.fromkeys(unusable, reason))


def _process_source(settings: AgentSettings) -> ProcessSource:
    if settings.simulate is None:
        return NvmlProcesses()
    return SimulatedProcesses(Conditions(settings.simulate_conditions))
