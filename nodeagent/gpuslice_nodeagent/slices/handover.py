"""What a container is given so that the runtime attaches its cards, as NVIDIA's plugin does it."""

import uuid
from collections.abc import Iterable, Mapping, Sequence

from gpuslice.domain import names
from gpuslice.domain.allocation import Grant
from gpuslice.domain.inventory import Gpu
from gpuslice_nodeagent.hardware.backend import UNKNOWN_MINOR
from gpuslice_nodeagent.kubelet.proto import deviceplugin_pb2 as pb
from gpuslice_nodeagent.settings import HandOver, Strategy

CONTROL_DEVICES = ("dev/nvidiactl", "dev/nvidia-uvm", "dev/nvidia-uvm-tools", "dev/nvidia-modeset")
_MOUNT_ROOT = "/var/run/nvidia-container-devices"


def hand_over(
    pod_uid: str,
    grant: Grant,
    gpus: Mapping[str, Gpu],
    settings: HandOver,
    control_devices: Iterable[str] = (),
) -> pb.ContainerAllocateResponse:
    """`control_devices` are those of `CONTROL_DEVICES` that this machine has."""
    cards = [gpus[piece.uuid] for piece in grant.slices]
    reply = pb.ContainerAllocateResponse(
        envs={
            names.MEMORY_BYTES_ENV: ",".join(str(piece.memory_bytes) for piece in grant.slices),
            names.CORE_PERCENT_ENV: ",".join(str(piece.core) for piece in grant.slices),
        }
    )
    cdi_names = [f"{settings.cdi_kind}={gpu.uuid}" for gpu in cards]
    if Strategy.CDI_ANNOTATIONS in settings.strategies:
        unique = uuid.uuid5(uuid.NAMESPACE_OID, f"{pod_uid}/{grant.container}")
        reply.annotations[f"cdi.k8s.io/nvidia-device-plugin_{unique}"] = ",".join(cdi_names)
    if Strategy.CDI_CRI in settings.strategies:
        reply.cdi_devices.extend(pb.CDIDevice(name=name) for name in cdi_names)
    # A CDI spec carries the device nodes and the environment itself.
    if settings.strategies & {Strategy.ENVVAR, Strategy.VOLUME_MOUNTS}:
        _list_devices(reply, cards, settings)
        if settings.pass_device_specs:
            own = (f"dev/nvidia{gpu.minor}" for gpu in cards if gpu.minor != UNKNOWN_MINOR)
            for path in (*control_devices, *own):
                host_path = str(settings.dev_root / path)
                reply.devices.add(container_path=f"/{path}", host_path=host_path, permissions="rw")
    return reply


def _list_devices(
    reply: pb.ContainerAllocateResponse, cards: Sequence[Gpu], settings: HandOver
) -> None:
    if Strategy.VOLUME_MOUNTS in settings.strategies:
        reply.envs[names.VISIBLE_DEVICES_ENV] = _MOUNT_ROOT
        for gpu in cards:
            reply.mounts.add(container_path=f"{_MOUNT_ROOT}/{gpu.uuid}", host_path="/dev/null")
    else:
        reply.envs[names.VISIBLE_DEVICES_ENV] = ",".join(gpu.uuid for gpu in cards)
