"""The node agent, put together."""

from collections.abc import Callable
from contextlib import closing

from gpuslice.kube.api import Api
from gpuslice.kube.events import EventRecorder
from gpuslice.runtime.http import create_app, serve
from gpuslice.runtime.process import Job, run_together
from gpuslice_nodeagent.hardware.backend import GpuBackend
from gpuslice_nodeagent.hardware.monitor import Monitor
from gpuslice_nodeagent.hardware.nvml import NvmlBackend
from gpuslice_nodeagent.hardware.simulated import SimulatedBackend
from gpuslice_nodeagent.health.notices import tell_affected_pods
from gpuslice_nodeagent.health.rivals import Rivals
from gpuslice_nodeagent.isolation.settings import MPS
from gpuslice_nodeagent.kubelet.offers import Offers
from gpuslice_nodeagent.kubelet.paths import KubeletPaths
from gpuslice_nodeagent.limits import Limits
from gpuslice_nodeagent.own_node import OwnNode
from gpuslice_nodeagent.publisher import Publisher
from gpuslice_nodeagent.settings import AgentSettings
from gpuslice_nodeagent.sharing.manager import Sharing
from gpuslice_nodeagent.slices.plugin import SlicePlugin
from gpuslice_nodeagent.slices.pods import NodePods

SOCKET_NAME = "gpuslice.sock"


async def run_agent(api: Api, settings: AgentSettings) -> None:
    """Run until cancelled. Several agents can share a process."""
    with closing(_open_backend(settings)) as backend:
        monitor = Monitor(backend, settings)
        monitor.amend("overcommit", settings.overcommit.applied_to)
        await monitor.scan()
        node = OwnNode(api, settings.node_name)
        publisher = Publisher(api, node, monitor)
        jobs: list[Job] = []
        checks: list[Callable[[], bool]] = [lambda: publisher.published]
        offers = None
        if settings.kubelet_dir is not None:
            paths = KubeletPaths(settings.kubelet_dir.absolute())
            pods = NodePods(api, settings.node_name)
            events = EventRecorder(api, "gpuslice-agent")
            offers = Offers(settings, paths)
            rivals = Rivals(monitor, offers, pods)
            rivals.look()
            sharing = Sharing(
                api,
                settings,
                mig=backend.mig,
                monitor=monitor,
                node=node,
                pods=pods,
                offers=offers,
                events=events,
            )
            await sharing.start()
            limits = Limits(api, settings, monitor=monitor, pods=pods, offers=offers, events=events)
            await limits.start()
            slices = SlicePlugin(
                settings, paths, monitor, pods, sharing.hand_over, limits.outfitter
            )
            jobs += [
                pods.run(),
                events.run(),
                rivals.run(),
                offers.tidy(api, node),
                offers.serve(slices, SOCKET_NAME),
                limits.run(),
                tell_affected_pods(monitor, pods, events),
            ]
            # The slices' one MPS daemon has every card, and giving one up would end its clients.
            if settings.isolation.provider != MPS:
                jobs.append(sharing.run())
            checks.append(lambda: offers.settled)
        if settings.listen is not None:
            app = create_app(lambda: all(check() for check in checks))
            jobs.append(serve(app, settings.listen))
        agent = run_together(monitor.run(), node.run(), publisher.run(), *jobs)
        await (offers.closing_gently(api, node, agent) if offers else agent)


def _open_backend(settings: AgentSettings) -> GpuBackend:
    if settings.simulate is None:
        return NvmlBackend()
    return SimulatedBackend(
        settings.node_name, settings.simulate, settings.simulate_conditions, settings.state_path
    )
