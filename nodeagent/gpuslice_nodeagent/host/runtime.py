"""What the node's container runtime offers, in its own words."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import grpc
import msgspec

from gpuslice_nodeagent.host.root import Root
from gpuslice_nodeagent.rpc import cri_pb2 as pb
from gpuslice_nodeagent.rpc.channel import dial
from gpuslice_nodeagent.rpc.cri_pb2_grpc import RuntimeServiceStub

# A distribution's own containerd comes first: the usual one beside it may be Docker's.
_CONTAINERD_SOCKETS = (
    "/run/k3s/containerd/containerd.sock",
    "/run/k0s/containerd.sock",
    "/var/snap/microk8s/common/run/containerd.sock",
    "/run/containerd/containerd.sock",
)
_CRIO_SOCKET = "/run/crio/crio.sock"
_OUR_SPEC_DIRECTORY = {Path("/var/run/cdi"), Path("/run/cdi")}
_TIMEOUT_SECONDS = 3


@dataclass(frozen=True, kw_only=True)
class Runtime:
    # From the directory in which the agent writes its spec.
    reads_cdi: bool = False
    # The handler that runs NVIDIA's runtime.
    nvidia_handler: str = ""
    nvidia_is_default: bool = False
    # Empty where the runtime does not say.
    handlers: tuple[str, ...] = ()


class _Options(msgspec.Struct):
    BinaryName: str = ""


class _Handler(msgspec.Struct):
    options: _Options | None = None


class _Containerd(msgspec.Struct, rename="camel"):
    default_runtime_name: str = ""
    runtimes: dict[str, _Handler] = {}


class _Config(msgspec.Struct, rename="camel"):
    containerd: _Containerd
    # Absent before 1.7, as the directories are, and again once it can no longer be turned off.
    enable_cdi: bool | None = msgspec.field(default=None, name="enableCDI")
    cdi_spec_dirs: list[str] | None = None


async def ask_runtime(host: Root) -> Runtime | None:
    if await _status(host, _CRIO_SOCKET) is not None:
        return Runtime(reads_cdi=True)
    for socket in _CONTAINERD_SOCKETS:
        if info := await _status(host, socket):
            with suppress(msgspec.DecodeError):
                return containerd_runtime(info.get("config", ""))
    return None


def containerd_runtime(config_json: str) -> Runtime:
    config = msgspec.json.decode(config_json, type=_Config)
    handlers, default = config.containerd.runtimes, config.containerd.default_runtime_name
    binaries = {name: it.options.BinaryName if it.options else "" for name, it in handlers.items()}
    # Kata's handlers have "nvidia" in their names too.
    nvidia = [name for name in sorted(handlers) if name == "nvidia" or _is_nvidia(binaries[name])]
    directories = set(map(Path, config.cdi_spec_dirs or ()))
    return Runtime(
        reads_cdi=config.enable_cdi is not False and bool(directories & _OUR_SPEC_DIRECTORY),
        nvidia_handler=default if default in nvidia else next(iter(nvidia), ""),
        nvidia_is_default=default in nvidia,
        handlers=tuple(sorted(handlers)),
    )


def _is_nvidia(binary: str) -> bool:
    return Path(binary).name.startswith("nvidia-")


async def _status(host: Root, socket: str) -> dict[str, str] | None:
    if (path := host.find(socket)) is None:
        return None
    async with dial(path) as channel:
        runtime = RuntimeServiceStub(channel)
        try:
            reply = await runtime.Status(pb.StatusRequest(verbose=True), timeout=_TIMEOUT_SECONDS)
        except grpc.aio.AioRpcError:
            return None
    return dict(reply.info)
