"""The node agent, put together."""

import asyncio
from collections.abc import Callable
from contextlib import closing

from gpuslice.kube.api import Api
from gpuslice.runtime.http import create_app, serve
from gpuslice.runtime.process import Job, run_together
from gpuslice_nodeagent.hardware.backend import GpuBackend
from gpuslice_nodeagent.hardware.monitor import Monitor
from gpuslice_nodeagent.hardware.nvml import NvmlBackend
from gpuslice_nodeagent.hardware.simulated import SimulatedBackend
from gpuslice_nodeagent.kubelet.paths import KubeletPaths
from gpuslice_nodeagent.kubelet.registration import Registration
from gpuslice_nodeagent.publisher import Publisher
from gpuslice_nodeagent.settings import AgentSettings
from gpuslice_nodeagent.slices.plugin import SlicePlugin
from gpuslice_nodeagent.slices.pods import NodePods

SOCKET_NAME = "gpuslice.sock"


async def run_agent(api: Api, settings: AgentSettings) -> None:
    """Run until cancelled. Several agents can share a process."""
    with closing(_open_backend(settings)) as backend:
        monitor = Monitor(backend, await asyncio.to_thread(backend.scan), settings.scan_seconds)
        publisher = Publisher(api, settings.node_name, monitor)
        jobs: list[Job] = [monitor.run(), publisher.run()]
        checks: list[Callable[[], bool]] = [lambda: publisher.published]
        if settings.kubelet_dir is not None:
            paths = KubeletPaths(settings.kubelet_dir.absolute())
            pods = NodePods(api, settings.node_name)
            plugin = SlicePlugin(settings, paths, monitor, pods)
            registration = Registration(plugin, paths, SOCKET_NAME)
            jobs += [pods.run(), registration.run()]
            checks.append(lambda: registration.settled)
        if settings.listen is not None:
            app = create_app(lambda: all(check() for check in checks))
            jobs.append(serve(app, settings.listen))
        await run_together(*jobs)


def _open_backend(settings: AgentSettings) -> GpuBackend:
    if settings.simulate is None:
        return NvmlBackend()
    return SimulatedBackend(settings.node_name, settings.simulate)
