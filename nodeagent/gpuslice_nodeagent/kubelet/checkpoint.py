"""The kubelet's record of which container holds which device IDs."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
from google.protobuf.message import DecodeError

from gpuslice_nodeagent.rpc import deviceplugin_pb2 as pb


class CheckpointError(Exception):
    """The checkpoint exists and cannot be read."""


@dataclass(frozen=True, slots=True)
class CheckpointEntry:
    pod_uid: str
    container: str
    device_ids: frozenset[str]
    annotations: dict[str, str]
    """From the plugin's reply to Allocate, which the kubelet stores whole."""
    resource: str = ""
    envs: dict[str, str] = field(default_factory=dict)


class _Entry(msgspec.Struct):
    PodUID: str
    ContainerName: str
    ResourceName: str
    # By NUMA node, or flat in the older format.
    DeviceIDs: dict[str, list[str]] | list[str] | None = None
    AllocResp: bytes | None = None


class _Data(msgspec.Struct):
    PodDeviceEntries: list[_Entry] | None = None
    RegisteredDevices: dict[str, list[str] | None] | None = None


class _Checkpoint(msgspec.Struct):
    Data: _Data


def parse_checkpoint(content: bytes, resource: str | None) -> list[CheckpointEntry]:
    """The entries for `resource`, or for every resource."""
    try:
        entries = msgspec.json.decode(content, type=_Checkpoint).Data.PodDeviceEntries or []
        return [_convert(entry) for entry in entries if resource in (None, entry.ResourceName)]
    except (msgspec.DecodeError, DecodeError) as error:
        raise CheckpointError(f"the kubelet's checkpoint is malformed: {error}") from error


def encode_checkpoint(entries: Iterable[CheckpointEntry]) -> bytes:
    """For a node that has no kubelet. It lacks the checksum, which only a kubelet reads."""
    stored = []
    for it in entries:
        reply = pb.ContainerAllocateResponse(annotations=it.annotations, envs=it.envs)
        ids = sorted(it.device_ids)
        stored.append(_Entry(it.pod_uid, it.container, it.resource, ids, reply.SerializeToString()))
    return msgspec.json.encode(_Checkpoint(_Data(stored)))


def read_checkpoint(path: Path, resource: str | None = None) -> list[CheckpointEntry]:
    return parse_checkpoint(_read(path), resource)


def read_device_ids(path: Path, is_live: Callable[[str], bool]) -> dict[str, set[str]]:
    """By resource, the IDs that any plugin offers or that a pod with a live UID holds."""
    try:
        data = msgspec.json.decode(_read(path), type=_Checkpoint).Data
    except msgspec.DecodeError as error:
        raise CheckpointError(f"the kubelet's checkpoint is malformed: {error}") from error
    offered = {name: set(ids or ()) for name, ids in (data.RegisteredDevices or {}).items()}
    for entry in data.PodDeviceEntries or ():
        if is_live(entry.PodUID):
            offered.setdefault(entry.ResourceName, set()).update(_ids(entry))
    return offered


def _read(path: Path) -> bytes:
    """The kubelet replaces the file atomically, and has none until a plugin lists devices."""
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return b'{"Data": {}}'
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from error


def _ids(entry: _Entry) -> frozenset[str]:
    ids = entry.DeviceIDs or []
    return frozenset[str]().union(*(ids.values() if isinstance(ids, dict) else [ids]))


def _convert(entry: _Entry) -> CheckpointEntry:
    reply = pb.ContainerAllocateResponse.FromString(entry.AllocResp or b"")
    return CheckpointEntry(
        entry.PodUID,
        entry.ContainerName,
        _ids(entry),
        dict(reply.annotations),
        entry.ResourceName,
        dict(reply.envs),
    )
