"""The device plugin API for one resource: a `DevicePlugin` decides, and this module speaks gRPC."""

from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from typing import Any, NoReturn, Protocol

import grpc
import structlog
from prometheus_client import Counter

from gpuslice.domain.text import printable
from gpuslice_nodeagent.kubelet.edits import ContainerEdits
from gpuslice_nodeagent.rpc import deviceplugin_pb2 as pb
from gpuslice_nodeagent.rpc.deviceplugin_pb2_grpc import DevicePluginServicer

OPTIONS = pb.DevicePluginOptions(pre_start_required=True, get_preferred_allocation_available=True)

_REFUSALS = Counter("gpuslice_agent_refusals", "Containers that were refused a start.")
_Context = grpc.aio.ServicerContext[Any, Any]


class Refused(Exception):
    """The container must not get the devices. The kubelet shows the message on its pod."""


async def _refuse(context: _Context, call: str, refusal: Refused) -> NoReturn:
    _REFUSALS.inc()
    structlog.get_logger().warning("container refused", call=call, reason=str(refusal))
    await context.abort(grpc.StatusCode.FAILED_PRECONDITION, printable(f"gpuslice: {refusal}"))


class DevicePlugin(Protocol):
    resource: str

    def devices(self) -> AsyncIterator[Mapping[str, bool]]:
        """Whether each ID is healthy: now, and again after each change."""

    async def prefer(
        self, available: Sequence[str], required: Sequence[str], count: int
    ) -> Sequence[str]:
        """The IDs that the kubelet should take. An error here would fail the pod."""

    async def allocate(self, ids: Sequence[str]) -> ContainerEdits:
        """What the container gets. Raising `Refused` fails its pod for good."""

    async def pre_start(self, ids: Sequence[str]) -> None:
        """Raising `Refused` blocks this start of the container; the kubelet tries again."""


class PluginService(DevicePluginServicer):
    def __init__(self, plugin: DevicePlugin, on_offer: Callable[[Iterable[str]], None]) -> None:
        self._plugin = plugin
        self._on_offer = on_offer
        self.watchers = 0
        """Open ListAndWatch streams. With none, the kubelet does not know of us."""

    async def GetDevicePluginOptions(
        self, request: pb.Empty, context: _Context
    ) -> pb.DevicePluginOptions:
        return OPTIONS

    async def ListAndWatch(self, request: pb.Empty, context: _Context) -> None:
        self.watchers += 1
        try:
            async for health in self._plugin.devices():
                self._on_offer(health)
                devices = [
                    pb.Device(ID=device, health="Healthy" if healthy else "Unhealthy")
                    for device, healthy in health.items()
                ]
                await context.write(pb.ListAndWatchResponse(devices=devices))
        finally:
            self.watchers -= 1

    async def GetPreferredAllocation(
        self, request: pb.PreferredAllocationRequest, context: _Context
    ) -> pb.PreferredAllocationResponse:
        reply = pb.PreferredAllocationResponse()
        for ask in request.container_requests:
            ids = await self._plugin.prefer(
                ask.available_deviceIDs, ask.must_include_deviceIDs, ask.allocation_size
            )
            reply.container_responses.add(deviceIDs=ids)
        return reply

    async def Allocate(self, request: pb.AllocateRequest, context: _Context) -> pb.AllocateResponse:
        # Containers are told apart by the checkpoint, which is written between calls.
        if len(request.container_requests) != 1:
            await context.abort(
                grpc.StatusCode.INVALID_ARGUMENT,
                f"gpuslice: expected one container a call, got {len(request.container_requests)}",
            )
        try:
            edits = await self._plugin.allocate(request.container_requests[0].devices_ids)
        except Refused as refusal:
            await _refuse(context, "Allocate", refusal)
        return pb.AllocateResponse(container_responses=[to_protobuf(edits)])

    async def PreStartContainer(
        self, request: pb.PreStartContainerRequest, context: _Context
    ) -> pb.PreStartContainerResponse:
        try:
            await self._plugin.pre_start(request.devices_ids)
        except Refused as refusal:
            await _refuse(context, "PreStartContainer", refusal)
        return pb.PreStartContainerResponse()


def to_protobuf(edits: ContainerEdits) -> pb.ContainerAllocateResponse:
    reply = pb.ContainerAllocateResponse(envs=edits.envs, annotations=edits.annotations)
    for mount in edits.mounts:
        source, target = str(mount.host_path), mount.container_path
        reply.mounts.add(host_path=source, container_path=target, read_only=mount.read_only)
    for device in edits.devices:
        source, target = str(device.host_path), device.container_path
        reply.devices.add(host_path=source, container_path=target, permissions="rw")
    reply.cdi_devices.extend(pb.CDIDevice(name=name) for name in edits.cdi_devices)
    return reply
