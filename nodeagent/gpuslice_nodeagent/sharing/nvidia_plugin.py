"""NVIDIA's device plugin reads the MIG instances only when it starts."""

import asyncio

from gpuslice.domain.errors import UserError
from gpuslice.kube.api import Api, ApiError
from gpuslice.kube.informer import decode_page, field_equals
from gpuslice.kube.objects import Pod
from gpuslice.kube.resources import PODS

_POLL_SECONDS = 0.5


class RestartError(UserError):
    """The plugin did not come back."""


async def restart_plugin(api: Api, node: str, label: str, timeout: float) -> None:
    """Delete the node's plugin pod, and wait until its DaemonSet has a new one ready."""
    query = {"fieldSelector": field_equals("spec.nodeName", node), "labelSelector": label}

    async def plugin_pods() -> list[Pod]:
        return decode_page(await api.list_page(PODS, "", query), Pod).items or []

    old = [pod.metadata for pod in await plugin_pods()]
    for metadata in old:
        try:
            path = PODS.path(metadata.name, metadata.namespace)
            await api.request("DELETE", path, {"preconditions": {"uid": metadata.uid}})
        except ApiError as error:
            if error.status not in (404, 409):
                raise
    uids = {metadata.uid for metadata in old}
    try:
        async with asyncio.timeout(timeout):
            while True:
                if any(pod.metadata.uid not in uids and _ready(pod) for pod in await plugin_pods()):
                    return
                await asyncio.sleep(_POLL_SECONDS)
    except TimeoutError:
        raise RestartError(
            f"no new pod labelled {label} was ready on this node within {timeout:g} s; "
            "check the DaemonSet of NVIDIA's device plugin"
        ) from None


def _ready(pod: Pod) -> bool:
    return any((each.type, each.status) == ("Ready", "True") for each in pod.status.conditions)
