"""An agent in the test's own process, and a kubelet whose every step the test decides."""

import asyncio
import base64
import contextlib
import json
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import grpc

from gpuslice.domain.names import GPU_SHARED
from gpuslice.kube.api import connect
from gpuslice.sim.cluster import ControlPlane
from gpuslice_nodeagent.agent import SOCKET_NAME, run_agent
from gpuslice_nodeagent.kubelet.paths import KubeletPaths
from gpuslice_nodeagent.rpc import deviceplugin_pb2 as pb
from gpuslice_nodeagent.rpc import deviceplugin_pb2_grpc as stubs
from gpuslice_nodeagent.rpc import podresources_pb2 as resources_pb
from gpuslice_nodeagent.rpc.channel import dial
from gpuslice_nodeagent.rpc.podresources_pb2_grpc import add_PodResourcesListerServicer_to_server
from gpuslice_nodeagent.settings.agent import AgentSettings


@contextlib.asynccontextmanager
async def running_agent(plane: ControlPlane, settings: AgentSettings) -> AsyncIterator[None]:
    async with connect(plane.kubeconfig) as api:
        task = asyncio.create_task(run_agent(api, settings))
        try:
            yield
        finally:
            task.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await task


class ScriptedKubelet:
    def __init__(self, root: Path) -> None:
        self.paths = KubeletPaths(root)
        self.registrations: asyncio.Queue[pb.RegisterRequest] = asyncio.Queue()
        self.device_lists: asyncio.Queue[dict[str, str]] = asyncio.Queue()
        self.rate_limited_calls = 0
        # By UID, the pods that the pod-resources API shows.
        self.active: dict[str, dict[str, Any]] = {}
        self._entries: list[dict[str, Any]] = []
        self._watches: list[asyncio.Task[None]] = []

    async def start(self) -> None:
        for socket in (self.paths.registration, self.paths.pod_resources):
            socket.parent.mkdir(exist_ok=True)
        (self.paths.plugins / SOCKET_NAME).unlink(missing_ok=True)
        self._server = grpc.aio.server()
        stubs.add_RegistrationServicer_to_server(self, self._server)
        add_PodResourcesListerServicer_to_server(self, self._server)
        for socket in (self.paths.registration, self.paths.pod_resources):
            self._server.add_insecure_port(f"unix:{socket}")
        await self._server.start()

    async def stop(self) -> None:
        await self.drop_plugin()
        await self._server.stop(None)

    async def drop_plugin(self) -> None:
        for watch in self._watches:
            watch.cancel()
        await asyncio.gather(*self._watches, return_exceptions=True)

    def begin(self, pod: dict[str, Any]) -> None:
        self.active[pod["metadata"]["uid"]] = pod

    async def allocate(self, pod: dict[str, Any], container: str, *ids: str) -> dict[str, str]:
        """Ask for one container, checkpoint the reply, and return its environment."""
        self.begin(pod)
        request = pb.AllocateRequest(container_requests=[{"devices_ids": ids}])
        (reply,) = (await self.call("Allocate", request)).container_responses
        self._entries.append(
            {
                "PodUID": pod["metadata"]["uid"],
                "ContainerName": container,
                "ResourceName": GPU_SHARED,
                "DeviceIDs": {"-1": ids},
                "AllocResp": base64.b64encode(reply.SerializeToString()).decode(),
            }
        )
        self.paths.checkpoint.write_text(json.dumps({"Data": {"PodDeviceEntries": self._entries}}))
        return dict(reply.envs)

    async def pre_start(self, *ids: str) -> None:
        request = pb.PreStartContainerRequest(devices_ids=ids)
        await self.call("PreStartContainer", request)

    async def call(self, method: str, request: Any) -> Any:
        async with dial(self.paths.plugins / SOCKET_NAME) as channel:
            return await getattr(stubs.DevicePluginStub(channel), method)(request, timeout=30)

    async def Register(self, request: pb.RegisterRequest, context: Any) -> pb.Empty:
        self._watches.append(asyncio.create_task(self._watch(request.endpoint)))
        self.registrations.put_nowait(request)
        return pb.Empty()

    async def _watch(self, endpoint: str) -> None:
        async with dial(self.paths.plugins / endpoint) as channel:
            async for reply in stubs.DevicePluginStub(channel).ListAndWatch(pb.Empty()):
                self.device_lists.put_nowait({device.ID: device.health for device in reply.devices})

    async def List(self, request: Any, context: Any) -> resources_pb.ListPodResourcesResponse:
        if self.rate_limited_calls:
            self.rate_limited_calls -= 1
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "rejected by rate limit")
        held = {(e["PodUID"], e["ContainerName"]): e["DeviceIDs"]["-1"] for e in self._entries}
        reply = resources_pb.ListPodResourcesResponse()
        for uid, pod in self.active.items():
            listing = reply.pod_resources.add(name=pod["metadata"]["name"], namespace="default")
            for container in pod["spec"]["containers"]:
                shown = listing.containers.add(name=container["name"])
                for device in held.get((uid, container["name"]), ()):
                    shown.devices.add(resource_name=GPU_SHARED, device_ids=[device])
        return reply
