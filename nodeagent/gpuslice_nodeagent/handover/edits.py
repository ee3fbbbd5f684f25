"""What a container is given so that the runtime attaches its cards, as NVIDIA's plugin does it."""

import uuid
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from gpuslice.domain import names
from gpuslice.domain.allocation import Grant
from gpuslice.domain.inventory import Gpu
from gpuslice_nodeagent.handover.choice import Method
from gpuslice_nodeagent.hardware.backend import UNKNOWN_MINOR
from gpuslice_nodeagent.kubelet.edits import ContainerEdits, DeviceSpec, Mount
from gpuslice_nodeagent.settings.handover import CDI_STRATEGIES, Strategy

_MOUNT_ROOT = "/var/run/nvidia-container-devices"
_AUTOMATIC_KIND = "runtime.nvidia.com/gpu"
# Where GKE mounts it, and so where CUDA images look.
_DRIVER_FOLDER = "/usr/local/nvidia"


def hand_over(
    pod_uid: str,
    grant: Grant,
    gpus: Mapping[str, Gpu],
    method: Method,
    control_nodes: Iterable[str] = (),
) -> ContainerEdits:
    cards = [gpus[piece.uuid] for piece in grant.slices]
    envs = {
        names.MEMORY_BYTES_ENV: ",".join(str(piece.memory_bytes) for piece in grant.slices),
        names.CORE_PERCENT_ENV: ",".join(str(piece.core) for piece in grant.slices),
    }
    owner, nodes = f"{pod_uid}/{grant.container}", (*control_nodes, *card_nodes(cards))
    return ContainerEdits(envs=envs) + attach(owner, [gpu.uuid for gpu in cards], nodes, method)


def attach(
    owner: str, uuids: Sequence[str], nodes: Iterable[str], method: Method
) -> ContainerEdits:
    """For cards or MIG instances. `owner` is any text unique within the container."""
    edits = ContainerEdits()
    cdi_names = [f"{method.cdi_kind}={device}" for device in uuids]
    if Strategy.CDI_ANNOTATIONS in method.strategies:
        unique = uuid.uuid5(uuid.NAMESPACE_OID, owner)
        edits.annotations[f"cdi.k8s.io/nvidia-device-plugin_{unique}"] = ",".join(cdi_names)
    if Strategy.CDI_CRI in method.strategies:
        edits.cdi_devices = cdi_names
    if method.driver_folder:
        edits.mounts.append(Mount(method.driver_folder, _DRIVER_FOLDER, read_only=True))
    if method.strategies - CDI_STRATEGIES:
        _list_devices(edits, uuids, method)
    elif method.has_own_spec or method.driver_folder:
        # A CUDA image says "all", which NVIDIA's runtime would add to the container's own cards.
        edits.envs[names.VISIBLE_DEVICES_ENV] = "void"
    # A CDI spec carries the device nodes itself.
    if method.pass_device_specs and (method.driver_folder or method.strategies - CDI_STRATEGIES):
        edits.devices = [DeviceSpec(method.dev_root / path, f"/{path}") for path in nodes]
    return edits


def card_nodes(cards: Iterable[Gpu]) -> list[str]:
    return [f"dev/nvidia{gpu.minor}" for gpu in cards if gpu.minor != UNKNOWN_MINOR]


def _list_devices(edits: ContainerEdits, uuids: Sequence[str], method: Method) -> None:
    edits.envs |= {f"NVIDIA_{feature.upper()}": "enabled" for feature in method.features}
    if Strategy.VOLUME_MOUNTS in method.strategies:
        edits.envs[names.VISIBLE_DEVICES_ENV] = _MOUNT_ROOT
        folder = f"{_MOUNT_ROOT}/cdi/{_AUTOMATIC_KIND}" if method.qualified else _MOUNT_ROOT
        edits.mounts += (Mount(Path("/dev/null"), f"{folder}/{device}") for device in uuids)
    else:
        prefix = f"{_AUTOMATIC_KIND}=" if method.qualified else ""
        edits.envs[names.VISIBLE_DEVICES_ENV] = ",".join(prefix + device for device in uuids)
