"""The mark on a pod that is about to be evicted, by which a broken-off eviction is undone.

The same write takes a Job's pod out of the Job's count. The Job controller does just that to the
pods that it deletes itself, when a Job is suspended or scaled down.
"""

from collections.abc import Awaitable, Callable
from http import HTTPStatus
from typing import Annotated, Literal

import msgspec

from gpuslice.domain import names
from gpuslice.kube.api import Api, ApiError, Json, KubeError
from gpuslice.kube.jobs import TRACKING_FINALIZER, TrackedPod, job_owner
from gpuslice.kube.objects import Fields, Metadata
from gpuslice.kube.resources import PODS
from gpuslice.kube.salvage import decode_object

_TRIES = 8


class Stamp(Fields, kw_only=True):
    version: Literal[1]
    # Tells one attempt at a pod from the next.
    attempt: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{1,32}\Z")]
    # Whether the Job's finalizer was taken off.
    untracked: bool = False

    def record_key(self, pod: Metadata) -> str:
        """A pod's owner can forge a stamp, so it reaches no other pod's record."""
        return f"{pod.uid}.{self.attempt}"


def stamp_of(pod: Metadata) -> Stamp | None:
    text = pod.annotations.get(names.EVICTING)
    try:
        return None if text is None else msgspec.json.decode(text, type=Stamp)
    except (msgspec.DecodeError, RecursionError):
        return None


def stamping(stamp: Stamp) -> Json:
    change: Json = {"annotations": {names.EVICTING: msgspec.json.encode(stamp).decode()}}
    if stamp.untracked:
        change["$deleteFromPrimitiveList/finalizers"] = [TRACKING_FINALIZER]
    return change


def unstamping(pod: Metadata, attempt: str) -> Json | None:
    """None if the stamp is another attempt's, or the pod is going after all."""
    stamp = stamp_of(pod)
    if stamp is None or stamp.attempt != attempt or pod.deletion_timestamp:
        return None
    change: Json = {"annotations": {names.EVICTING: None}}
    if stamp.untracked and job_owner(pod):
        change["finalizers"] = [TRACKING_FINALIZER]
    return change


async def read_pod(api: Api, pod: Metadata) -> TrackedPod | None:
    """This very pod, and never a later one of its name."""
    body = await api.find(PODS, pod.name, pod.namespace)
    live = None if body is None else decode_object(body, TrackedPod)
    return live if live and live.metadata.uid == pod.uid else None


async def edit_metadata(
    api: Api, pod: Metadata, change_for: Callable[[TrackedPod], Awaitable[Json | None]]
) -> bool:
    """Change the pod only as it was read. False if it has gone, or needs no change."""
    for _ in range(_TRIES):
        live = await read_pod(api, pod)
        if live is None or (change := await change_for(live)) is None:
            return False
        body = {"metadata": change | {"resourceVersion": live.metadata.resource_version}}
        try:
            await api.patch(PODS, pod.name, body, pod.namespace, kind="strategic")
        except ApiError as error:
            if error.status not in (HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT):
                raise
        else:
            return True
    raise KubeError(f"pod {pod.key} keeps changing")
