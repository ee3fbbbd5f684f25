"""The reconciler, assembled."""

from dataclasses import dataclass, field

from gpuslice.kube.api import Api
from gpuslice.kube.events import EventRecorder
from gpuslice.kube.lease import Election
from gpuslice.runtime.address import Address
from gpuslice.runtime.http import create_app, serve
from gpuslice.runtime.process import Job, run_together
from gpuslice_reconciler.autoscaler_plugin import AutoscalerPlugin
from gpuslice_reconciler.controller import NodeController
from gpuslice_reconciler.gpu_plugin import GpuPlugin
from gpuslice_reconciler.partitioning.controller import Partitioner, PartitionTimes


@dataclass(frozen=True, kw_only=True)
class ReconcilerSettings:
    config_map: tuple[str, str]
    lease: tuple[str, str]
    listen: Address | None = None
    partitioning: PartitionTimes = field(default_factory=PartitionTimes)
    autoscaler: bool = False


async def run_reconciler(api: Api, settings: ReconcilerSettings) -> None:
    events = EventRecorder(api, "gpuslice-reconciler")
    partitioner = Partitioner(api, events, settings.partitioning)
    plugins = GpuPlugin(), AutoscalerPlugin(enabled=settings.autoscaler)
    controller = NodeController(api, plugins, events, settings.config_map, partitioner.node_changed)

    async def lead() -> None:
        await run_together(controller.work(), partitioner.work())

    election = Election(api, *settings.lease)
    # A standby watches too, so that it can take over at once.
    jobs: list[Job] = [
        controller.watch(),
        partitioner.watch(),
        events.run(),
        election.run(lead),
    ]
    if settings.listen:
        app = create_app(ready=[controller.why_stale, election.why_unable])
        jobs.append(serve(app, settings.listen))
    await run_together(*jobs)
