"""Edits of waiting pods. Any edit has kube-scheduler try one again before five minutes are up."""

import secrets

import structlog

from gpuslice.domain import names
from gpuslice.domain.text import is_name
from gpuslice.kube.api import Api, ApiError, KubeError
from gpuslice.kube.feed import metadata_of
from gpuslice.kube.moves import show_reservation
from gpuslice.kube.partitions import show_clearance
from gpuslice.kube.resources import PODS
from gpuslice.runtime import clock
from gpuslice.scheduling.actions import Announce, Clear, Wake
from gpuslice.scheduling.pods import UnboundPod
from gpuslice.scheduling.scheduler import Scheduler

RETRY_SECONDS = 1.0

log = structlog.get_logger()


async def touch(api: Api, pod: UnboundPod, **preconditions: str) -> None:
    """Change a pod, and so its resource version, in a way that means nothing."""
    metadata = {"annotations": {names.RETRY: secrets.token_hex(6)}, **preconditions}
    await api.patch(PODS, pod.name, {"metadata": metadata}, pod.namespace)


async def wake(api: Api, scheduler: Scheduler, action: Wake) -> None:
    pod = action.pod
    if not (is_name(pod.name) and is_name(pod.namespace)):
        return
    try:
        if action.nominated_node is not None:
            await _nominate(api, pod, action.nominated_node)
        await touch(api, pod, uid=pod.uid)
    except KubeError as error:
        if not (isinstance(error, ApiError) and error.status in (404, 409, 422)):
            log.warning("pod not woken", pod=f"{pod.namespace}/{pod.name}", error=str(error))
            scheduler.wake(pod.uid, clock.now() + RETRY_SECONDS)


async def announce(api: Api, action: Announce) -> None:
    """The scheduler asks again while a waiting pod's status differs."""
    pod = action.pod
    try:
        if is_name(pod.name) and is_name(pod.namespace):
            await show_reservation(api, metadata_of(pod), action.reserved)
    except KubeError as error:
        if not (isinstance(error, ApiError) and error.status == 404):
            log.warning("reservation not shown", pod=pod.name, error=str(error))


async def clear(api: Api, action: Clear) -> None:
    """The scheduler asks again while the pod's status differs."""
    pod = action.pod
    try:
        if is_name(pod.name) and is_name(pod.namespace):
            await show_clearance(api, metadata_of(pod), action.clearance)
    except KubeError as error:
        if not (isinstance(error, ApiError) and error.status == 404):
            log.warning("room in the quota not shown", pod=pod.name, error=str(error))


async def _nominate(api: Api, pod: UnboundPod, node: str) -> None:
    body = {"metadata": {"uid": pod.uid}, "status": {"nominatedNodeName": node or None}}
    try:
        await api.patch(PODS, pod.name, body, pod.namespace, subresource="status")
    except ApiError as error:
        if error.status != 403:
            raise
        # A wake still gives the pod another sample of nodes.
        log.warning("cannot nominate a node", error=str(error))
