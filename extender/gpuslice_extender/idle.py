"""What the extender writes about idle pods: the warning, a Notebook's stop, and a replacement."""

import structlog

from gpuslice.domain import names
from gpuslice.domain.duration import readable_duration
from gpuslice.kube.api import Api, KubeError
from gpuslice.kube.events import EventRecorder
from gpuslice.kube.feed import metadata_of
from gpuslice.kube.fit.reader import Reader
from gpuslice.kube.moves import annotate
from gpuslice.kube.notebooks import stop_notebook_of
from gpuslice.kube.objects import Metadata
from gpuslice.scheduling.actions import MarkReplacement, WarnIdle

log = structlog.get_logger()


async def warn_owner(api: Api, events: EventRecorder, warning: WarnIdle) -> bool:
    """False if the pod could not be read."""
    try:
        pods = await Reader(api).bound({warning.uid: warning.promise})
    except KubeError as error:
        log.warning("idle pod not warned", uid=warning.uid, error=str(error))
        return False
    quiet, timeout, left = map(
        readable_duration, (warning.quiet_seconds, warning.timeout, warning.in_seconds)
    )
    message = (
        f"it has done no GPU compute for {quiet}, and its {names.IDLE_TIMEOUT} is {timeout}; "
        f"unless it does some within {left}, it may be stopped for a pod that waits"
    )
    for pod in pods.values():
        events.warn("Pod", pod.metadata, "GpuIdle", message)
    return True


async def stop_notebook(api: Api, events: EventRecorder, pod: Metadata) -> None:
    """Of an evicted pod. Before the eviction, it would get round a budget and the history."""
    try:
        await stop_notebook_of(api, pod)
    except KubeError as error:
        message = f"its Notebook is not stopped, so its next pod waits for free room: {error}"
        events.warn("Pod", pod, "NotebookNotStopped", message)


async def mark_replacement(api: Api, action: MarkReplacement) -> None:
    """It is asked for again until the watch shows it."""
    try:
        await annotate(api, metadata_of(action.pod), {names.REPLACES_IDLE: "true"})
    except KubeError as error:
        log.warning("replacement not annotated", pod=action.pod.name, error=str(error))
