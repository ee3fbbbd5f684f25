"""The pods that the kubelet has admitted or is admitting."""

from dataclasses import dataclass
from pathlib import Path

import grpc

from gpuslice_nodeagent.rpc import podresources_pb2 as pb
from gpuslice_nodeagent.rpc.channel import dial
from gpuslice_nodeagent.rpc.podresources_pb2_grpc import PodResourcesListerStub

_TIMEOUT_SECONDS = 3


class PodResourcesError(Exception):
    """The kubelet did not list its pods."""


@dataclass(frozen=True, slots=True)
class ListedPod:
    """The kubelet gives no UID, and leaves out ordinary init containers."""

    namespace: str
    name: str
    device_ids: dict[str, frozenset[str]]
    """By container name."""


async def list_pods(socket: Path, resource: str) -> list[ListedPod]:
    """Every active pod, with the IDs of `resource` that its containers hold."""
    return [
        ListedPod(pod.namespace, pod.name, {c.name: _ids(c, resource) for c in pod.containers})
        for pod in (await _list(socket)).pod_resources
    ]


async def held_devices(socket: Path) -> set[tuple[str, str]]:
    """The resource and ID of every device that a listed container holds."""
    return {
        (group.resource_name, device)
        for pod in (await _list(socket)).pod_resources
        for container in pod.containers
        for group in container.devices
        for device in group.device_ids
    }


async def _list(socket: Path) -> pb.ListPodResourcesResponse:
    async with dial(socket) as channel:
        try:
            reply: pb.ListPodResourcesResponse = await PodResourcesListerStub(channel).List(
                pb.ListPodResourcesRequest(), timeout=_TIMEOUT_SECONDS
            )
        except grpc.aio.AioRpcError as error:
            raise PodResourcesError(f"cannot list pods at {socket}: {error.details()}") from error
    return reply


def _ids(container: pb.ContainerResources, resource: str) -> frozenset[str]:
    held = (group.device_ids for group in container.devices if group.resource_name == resource)
    return frozenset().union(*held)
