"""Keeps one device plugin served and registered, whatever the kubelet does.

A starting kubelet deletes every plugin's socket and makes its own anew. Polling for that is
two `stat` calls, and unlike inotify it also works before the directory exists.
"""

import asyncio
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import grpc
import structlog

from gpuslice_nodeagent.kubelet.paths import KubeletPaths
from gpuslice_nodeagent.kubelet.plugin import OPTIONS, DevicePlugin, PluginService
from gpuslice_nodeagent.rpc import deviceplugin_pb2 as pb
from gpuslice_nodeagent.rpc import deviceplugin_pb2_grpc as stubs
from gpuslice_nodeagent.rpc.channel import dial

_POLL_SECONDS = 0.25
_RETRY_SECONDS = 1
# The kubelet dials back during Register, and allows itself 10 s for that.
_REGISTER_SECONDS = 15
# How long a kubelet may go without watching our devices before we take it to have dropped us.
_UNWATCHED_SECONDS = 3
_DRAIN_SECONDS = 1


class _RegistrationError(Exception):
    pass


class Registration:
    def __init__(
        self,
        plugin: DevicePlugin,
        paths: KubeletPaths,
        socket_name: str,
        on_offer: Callable[[Iterable[str]], None],
    ) -> None:
        self._on_offer = on_offer
        self._plugin = plugin
        self._paths = paths
        self._socket_name = socket_name
        self._log = structlog.get_logger().bind(resource=plugin.resource)
        self._problem = ""
        self._registered = False

    @property
    def settled(self) -> bool:
        """Registered, or there is no kubelet to register with."""
        return self._registered or _identity(self._paths.registration) is None

    @property
    def _socket(self) -> Path:
        return self._paths.plugins / self._socket_name

    async def run(self) -> None:
        while True:
            if _identity(self._paths.registration) is None:
                if self._is_new("no kubelet"):
                    self._log.info("waiting for a kubelet", socket=str(self._paths.registration))
                await asyncio.sleep(_POLL_SECONDS)
                continue
            try:
                await self._serve_one_kubelet()
            except _RegistrationError as error:
                if self._is_new(str(error)):
                    self._log.warning("not registered with the kubelet", reason=str(error))
                await asyncio.sleep(_RETRY_SECONDS)

    async def _serve_one_kubelet(self) -> None:
        service = PluginService(self._plugin, self._on_offer)
        server = grpc.aio.server()
        stubs.add_DevicePluginServicer_to_server(service, server)
        try:
            server.add_insecure_port(f"unix:{self._socket}")
        except RuntimeError as error:
            raise _RegistrationError(
                f"cannot listen on {self._socket}: it must be writable and at most 107 bytes long"
            ) from error
        try:
            await server.start()
            sockets = self._sockets()
            await self._register()
            self._registered, self._problem = True, ""
            self._log.info("registered with the kubelet")
            watched = time.monotonic()
            while self._sockets() == sockets and time.monotonic() - watched < _UNWATCHED_SECONDS:
                await asyncio.sleep(_POLL_SECONDS)
                if service.watchers:
                    watched = time.monotonic()
        finally:
            self._registered = False
            # It uses asyncio.wait_for, which on Python 3.11 can swallow our cancellation.
            await asyncio.shield(server.stop(_DRAIN_SECONDS))

    async def _register(self) -> None:
        request = pb.RegisterRequest(
            version="v1beta1",
            endpoint=self._socket.name,
            resource_name=self._plugin.resource,
            options=OPTIONS,
        )
        async with dial(self._paths.registration) as channel:
            try:
                await stubs.RegistrationStub(channel).Register(request, timeout=_REGISTER_SECONDS)
            except grpc.aio.AioRpcError as error:
                raise _RegistrationError(error.details()) from error

    def _sockets(self) -> tuple[object, object]:
        return _identity(self._paths.registration), _identity(self._socket)

    def _is_new(self, problem: str) -> bool:
        previous, self._problem = self._problem, problem
        return problem != previous


def _identity(socket: Path) -> tuple[int, int] | None:
    """Changes when the file is replaced. The inode number alone is often reused."""
    try:
        status = socket.stat()
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns
