"""Says on the Device and on each pod whether limits are enforced, watched or only counted."""

import time
from collections.abc import Iterable, Mapping
from functools import partial

import msgspec
import structlog
from msgspec.structs import replace

from gpuslice.domain.inventory import Control, Enforcement, Inventory
from gpuslice.kube.api import Api, KubeError
from gpuslice.kube.objects import Metadata
from gpuslice.kube.resources import PODS
from gpuslice_nodeagent.inventory.monitor import Monitor
from gpuslice_nodeagent.isolation.manager import provider_of
from gpuslice_nodeagent.isolation.vgpu_manager import counts_all_use
from gpuslice_nodeagent.kubelet.checkpoint import CheckpointEntry
from gpuslice_nodeagent.metering.meter import Meter
from gpuslice_nodeagent.metering.reading import ContainerKey, MeteredContainer
from gpuslice_nodeagent.settings.isolation import MPS, NONE, VGPU_MANAGER

ANNOTATION = "gpuslice.io/enforcement"
_VERSION = 1
_RETRY_SECONDS = 30

log = structlog.get_logger()


def enforcement(provider: str, watching: Enforcement) -> Enforcement:
    if provider == NONE:
        return watching
    # MPS caps each process, so two of them can exceed their container's grant.
    memory = watching.memory if provider == MPS else Control.ENFORCED
    return Enforcement(provider=provider, memory=memory, compute=Control.ENFORCED)


def outdated_annotations(
    containers: Mapping[ContainerKey, MeteredContainer],
    checkpoint: Iterable[CheckpointEntry],
    watching: Enforcement,
) -> list[tuple[Metadata, str]]:
    """Each pod whose annotation is not yet right, with the right one."""
    pods: dict[str, Metadata] = {}
    by_pod: dict[str, dict[str, Enforcement]] = {}
    for entry in checkpoint:
        container = containers.get((entry.pod_uid, entry.container))
        if container and container.slices:
            shown = enforcement(provider_of(entry), watching)
            if shown.provider == VGPU_MANAGER and not counts_all_use(entry.envs):
                shown = replace(watching, provider=VGPU_MANAGER)
            if not container.slices[0].core:
                # It reserved no compute, so it has no such limit to enforce.
                shown = replace(shown, compute=watching.compute)
            pods[entry.pod_uid] = container.pod.metadata
            by_pod.setdefault(entry.pod_uid, {})[entry.container] = shown
    wanted = (
        (pod, {"version": _VERSION, "containers": dict(sorted(by_pod[uid].items()))})
        for uid, pod in pods.items()
    )
    texts = ((pod, msgspec.json.encode(value).decode()) for pod, value in wanted)
    return [(pod, text) for pod, text in texts if pod.annotations.get(ANNOTATION) != text]


def annotate_device(monitor: Monitor, meter: Meter, provider: str) -> None:
    monitor.amend("enforcement", partial(_with_enforcement, meter, provider))


def _with_enforcement(meter: Meter, provider: str, inventory: Inventory) -> Inventory:
    return replace(inventory, enforcement=enforcement(provider, meter.watching))


async def annotate_pods(api: Api, meter: Meter) -> None:
    paused_until = 0.0
    async for reading in meter.readings.follow():
        if reading.at < paused_until:
            continue
        for pod, text in outdated_annotations(reading.containers, meter.checkpoint, meter.watching):
            patch = {"metadata": {"uid": pod.uid, "annotations": {ANNOTATION: text}}}
            try:
                await api.patch(PODS, pod.name, patch, pod.namespace)
            except KubeError as error:
                # Such a pod has gone, or has been replaced.
                if getattr(error, "status", 0) not in (404, 409, 422):
                    log.warning("enforcement not shown", pod=pod.key, error=str(error))
                    paused_until = time.monotonic() + _RETRY_SECONDS
                    break
