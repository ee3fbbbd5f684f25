"""What a container is given so that the runtime attaches its cards, as NVIDIA's plugin does it."""

import uuid
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from gpuslice.domain import names
from gpuslice.domain.allocation import Grant
from gpuslice.domain.inventory import Gpu
from gpuslice_nodeagent.hardware.backend import UNKNOWN_MINOR
from gpuslice_nodeagent.kubelet.proto import deviceplugin_pb2 as pb
from gpuslice_nodeagent.settings import HandOver, Strategy

_CONTROL_DEVICES = ("dev/nvidiactl", "dev/nvidia-uvm", "dev/nvidia-uvm-tools", "dev/nvidia-modeset")
_MOUNT_ROOT = "/var/run/nvidia-container-devices"


def hand_over(
    pod_uid: str,
    grant: Grant,
    gpus: Mapping[str, Gpu],
    settings: HandOver,
    control_nodes: Iterable[str] = (),
) -> pb.ContainerAllocateResponse:
    cards = [gpus[piece.uuid] for piece in grant.slices]
    reply = pb.ContainerAllocateResponse(
        envs={
            names.MEMORY_BYTES_ENV: ",".join(str(piece.memory_bytes) for piece in grant.slices),
            names.CORE_PERCENT_ENV: ",".join(str(piece.core) for piece in grant.slices),
        }
    )
    nodes = (*control_nodes, *card_nodes(cards))
    attach(reply, f"{pod_uid}/{grant.container}", [gpu.uuid for gpu in cards], nodes, settings)
    return reply


def attach(
    reply: pb.ContainerAllocateResponse,
    owner: str,
    uuids: Sequence[str],
    nodes: Iterable[str],
    settings: HandOver,
) -> None:
    """Add cards or MIG instances to `reply`. `owner` is any text unique within the container."""
    cdi_names = [f"{settings.cdi_kind}={device}" for device in uuids]
    if Strategy.CDI_ANNOTATIONS in settings.strategies:
        unique = uuid.uuid5(uuid.NAMESPACE_OID, owner)
        reply.annotations[f"cdi.k8s.io/nvidia-device-plugin_{unique}"] = ",".join(cdi_names)
    if Strategy.CDI_CRI in settings.strategies:
        reply.cdi_devices.extend(pb.CDIDevice(name=name) for name in cdi_names)
    # A CDI spec carries the device nodes and the environment itself.
    if settings.strategies & {Strategy.ENVVAR, Strategy.VOLUME_MOUNTS}:
        _list_devices(reply, uuids, settings)
        for path in nodes if settings.pass_device_specs else ():
            host_path = str(settings.dev_root / path)
            reply.devices.add(container_path=f"/{path}", host_path=host_path, permissions="rw")


def card_nodes(cards: Iterable[Gpu]) -> list[str]:
    return [f"dev/nvidia{gpu.minor}" for gpu in cards if gpu.minor != UNKNOWN_MINOR]


def control_devices(settings: HandOver) -> list[str]:
    # In a container, the driver's nodes are in our own /dev and not under the host's root.
    roots = (settings.dev_root, Path("/"))
    return [path for path in _CONTROL_DEVICES if any((root / path).exists() for root in roots)]


def _list_devices(
    reply: pb.ContainerAllocateResponse, uuids: Sequence[str], settings: HandOver
) -> None:
    if Strategy.VOLUME_MOUNTS in settings.strategies:
        reply.envs[names.VISIBLE_DEVICES_ENV] = _MOUNT_ROOT
        for device in uuids:
            reply.mounts.add(container_path=f"{_MOUNT_ROOT}/{device}", host_path="/dev/null")
    else:
        reply.envs[names.VISIBLE_DEVICES_ENV] = ",".join(uuids)
