"""The formats shared with the kubelet."""

import base64
import json
import subprocess
import sys
from pathlib import Path
from types import ModuleType

import pytest
from google.protobuf import descriptor_pb2, descriptor_pool
from google.protobuf.descriptor import FileDescriptor

from gpuslice_nodeagent.kubelet.checkpoint import (
    CheckpointEntry,
    CheckpointError,
    parse_checkpoint,
    read_checkpoint,
)
from gpuslice_nodeagent.rpc import cri_pb2, deviceplugin_pb2, podresources_pb2


@pytest.mark.parametrize("ids", [["a", "b"], {"-1": ["a", "b"]}, {"0": ["a"], "1": ["b"]}])
def test_both_checkpoint_formats_are_read(ids: object) -> None:
    reply = deviceplugin_pb2.ContainerAllocateResponse(annotations={"k": "v"}).SerializeToString()
    ours = {
        "PodUID": "uid",
        "ContainerName": "main",
        "ResourceName": "ours",
        "DeviceIDs": ids,
        "AllocResp": base64.b64encode(reply).decode(),
    }
    content = {"Data": {"PodDeviceEntries": [ours, ours | {"ResourceName": "nic"}]}, "Checksum": 1}
    assert parse_checkpoint(json.dumps(content).encode(), "ours") == [
        CheckpointEntry("uid", "main", frozenset("ab"), {"k": "v"}, "ours")
    ]


def test_a_new_kubelet_has_no_entries(tmp_path: Path) -> None:
    assert read_checkpoint(tmp_path / "absent", "ours") == []
    assert parse_checkpoint(b'{"Data":{"PodDeviceEntries":null}}', "ours") == []


@pytest.mark.parametrize("content", [b"", b"{}", b'{"Data":', b'{"Data":{"PodDeviceEntries":[1]}}'])
def test_a_corrupt_checkpoint_is_never_read_as_empty(content: bytes) -> None:
    with pytest.raises(CheckpointError, match="malformed"):
        parse_checkpoint(content, "ours")


@pytest.mark.parametrize("module", [cri_pb2, deviceplugin_pb2, podresources_pb2])
def test_the_generated_modules_match_their_proto_files(module: ModuleType, tmp_path: Path) -> None:
    root, output = Path(str(module.__file__)).parents[2], tmp_path / "descriptors"
    protoc = [sys.executable, "-m", "grpc_tools.protoc", f"-I{root}", f"-o{output}"]
    subprocess.run([*protoc, root / module.DESCRIPTOR.name], check=True)
    (compiled,) = descriptor_pb2.FileDescriptorSet.FromString(output.read_bytes()).file

    def fields(file: FileDescriptor) -> set[tuple[str, int, int, bool]]:
        messages = file.message_types_by_name.values()
        return {(f.full_name, f.number, f.type, f.is_repeated) for m in messages for f in m.fields}

    fresh = descriptor_pool.DescriptorPool().AddSerializedFile(compiled.SerializeToString())
    assert fields(fresh) == fields(module.DESCRIPTOR)
