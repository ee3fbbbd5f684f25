"""What each library's containers are given."""

import mmap
import struct
from pathlib import Path

import msgspec
import pytest

from gpuslice.domain.allocation import Grant, Slice
from gpuslice.domain.demand import Role
from gpuslice.domain.errors import UserError
from gpuslice.domain.inventory import Gpu
from gpuslice.domain.quantity import GI
from gpuslice_nodeagent.isolation import vgpu_config
from gpuslice_nodeagent.isolation.directories import ContainerDirectory
from gpuslice_nodeagent.isolation.hami_core import HamiCore
from gpuslice_nodeagent.isolation.manager import IsolationManager, provider_of
from gpuslice_nodeagent.isolation.vgpu_manager import VgpuManager
from gpuslice_nodeagent.kubelet.checkpoint import CheckpointEntry
from gpuslice_nodeagent.kubelet.plugin import Refused
from gpuslice_nodeagent.pods.node_pod import NodePod
from gpuslice_nodeagent.settings.isolation import IsolationSettings

CURRENT_VGPU = b"vgpu config header mismatch"
GPUS = [
    Gpu(uuid="GPU-a", minor=0, memory_bytes=80 * GI, bus_id="0000:8a:00.0"),
    Gpu(uuid="GPU-b", minor=1, memory_bytes=16 * GI, bus_id="0000:0f:00.0"),
]
GRANT = Grant("main", Role.APP, (Slice("GPU-a", 25, 20 * GI), Slice("GPU-b", 25, 4 * GI)))


def stored(uid: str = "u1", **container: object) -> NodePod:
    metadata = {"uid": uid, "name": "p", "namespace": "ns"}
    spec = {"containers": [{"name": "main", **container}]}
    return msgspec.convert({"metadata": metadata, "spec": spec}, NodePod)


def isolation(
    state: Path, name: str, content: bytes = b"one", **settings: bool
) -> IsolationManager:
    (library := state / "installed.so").write_bytes(content)
    provider = (
        HamiCore(library, state)
        if name == "hami-core"
        else VgpuManager(library, state, cgroup_v2=True)
    )
    return IsolationManager(
        IsolationSettings(provider=name, **settings), provider, state / "containers"
    )


def host_paths(reply) -> dict[str, Path]:
    return {mount.container_path: Path(mount.host_path) for mount in reply.mounts}


def entry(reply) -> CheckpointEntry:
    return CheckpointEntry("u1", "main", frozenset(), dict(reply.annotations))


async def test_hami_core_gets_a_limit_for_each_card_in_bus_order(tmp_path: Path) -> None:
    reply = await isolation(tmp_path, "hami-core").container_edits(stored(), GRANT, GPUS)
    limits = [reply.envs[f"CUDA_DEVICE_MEMORY_LIMIT_{index}"] for index in (0, 1)]
    assert (limits, reply.envs["CUDA_DEVICE_SM_LIMIT"]) == (["4096m", "20480m"], "25")
    assert "CUDA_DEVICE_MEMORY_LIMIT_0=4096m\n" in host_paths(reply)["/overrideEnv"].read_text()
    writable = {mount.container_path for mount in reply.mounts if not mount.read_only}
    assert writable == {"/usr/local/vgpu", "/tmp/vgpulock"}


async def test_an_upgrade_leaves_a_running_containers_library_alone(tmp_path: Path) -> None:
    old = await isolation(tmp_path, "hami-core", b"one").container_edits(stored(), GRANT, GPUS)
    mounted = host_paths(old)["/usr/local/vgpu/libvgpu.so"]
    with mounted.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as mapped:
        upgraded = isolation(tmp_path, "hami-core", b"two")
        new = await upgraded.container_edits(stored("u2"), GRANT, GPUS)
        await upgraded.before_start(stored(), GRANT, GPUS, provider_of(entry(old)))
        assert mapped[:] == mounted.read_bytes() == b"one"
    assert host_paths(new)["/usr/local/vgpu/libvgpu.so"].read_bytes() == b"two"


async def test_vgpu_manager_sees_a_new_limit_in_the_file_that_it_has_mapped(tmp_path: Path) -> None:
    reply = await isolation(tmp_path, "vgpu-manager", CURRENT_VGPU).container_edits(
        stored(), GRANT, GPUS
    )
    path = host_paths(reply)["/etc/vgpu-manager/config"] / "vgpu.config"
    with path.open("rb") as file:
        mapped = mmap.mmap(file.fileno(), 8192, mmap.MAP_PRIVATE, mmap.PROT_READ)

    def second_card() -> tuple[object, ...]:
        return struct.unpack_from("=I4x5s43x2Q7i", mapped, 512 + 128)

    assert struct.unpack_from("=4I", mapped) == (0x56474346, 1, 2560, 16)
    assert struct.unpack_from("=i", mapped, 416) == (102,)
    assert reply.envs["MANAGER_COMPATIBILITY_MODE"] == reply.envs["ENV_COMPATIBILITY_MODE"] == "102"
    assert second_card() == (0, b"GPU-a", 20 * GI, 20 * GI, 25, 25, 1, 1, 1, 0, 1)
    vgpu_config.set_compute(path, 2, 60)
    assert second_card() == (2, b"GPU-a", 20 * GI, 20 * GI, 60, 60, 1, 1, 1, 0, 1)


async def test_an_earlier_vgpu_manager_gets_only_the_environment(tmp_path: Path) -> None:
    reply = await isolation(tmp_path, "vgpu-manager").container_edits(stored(), GRANT, GPUS)
    assert (reply.envs["GPU_DEVICES_UUID"], reply.envs["CUDA_MEM_LIMIT_1"]) == (
        "GPU-b,GPU-a",
        "20480m",
    )
    assert not list(host_paths(reply)["/etc/vgpu-manager/config"].iterdir())
    with pytest.raises(UserError, match="only with cgroup v1"):
        isolation(tmp_path, "vgpu-manager", b"/etc/vgpu-manager/.host_cgroup")


@pytest.mark.parametrize(
    ("container", "blocked"),
    [
        ({"env": [{"name": "CUDA_DISABLE_CONTROL", "value": "true"}]}, False),
        ({"env": [{"name": "CUDA_DEVICE_MEMORY_LIMIT_0", "value": "0"}]}, True),
        ({"volumeMounts": [{"mountPath": "/etc//ld.so.preload"}]}, True),
    ],
)
async def test_a_pod_opts_out_only_if_allowed(tmp_path: Path, container, blocked: bool) -> None:
    pod, strict = stored(**container), isolation(tmp_path, "hami-core")
    reply = await strict.container_edits(pod, GRANT, GPUS)
    assert "/etc/ld.so.preload" in host_paths(reply)
    if blocked:
        with pytest.raises(Refused, match="would lift its GPU limits"):
            await strict.before_start(pod, GRANT, GPUS, provider_of(entry(reply)))

    lenient = isolation(tmp_path, "hami-core", allow_opt_out=True)
    assert not (await lenient.container_edits(pod, GRANT, GPUS)).mounts
    assert (await lenient.container_edits(stored(), GRANT, GPUS)).mounts


async def test_a_restart_empties_scratch_without_following_links(tmp_path: Path) -> None:
    hami = isolation(tmp_path, "hami-core")
    reply = await hami.container_edits(stored(), GRANT, GPUS)
    cache = host_paths(reply)["/usr/local/vgpu"]
    (cache / "link").symlink_to(tmp_path / "library")

    await hami.before_start(stored(), GRANT, GPUS, provider_of(entry(reply)))

    assert not list(cache.iterdir())
    assert (tmp_path / "library" / "libvgpu.so").exists()


@pytest.mark.parametrize("text", ["..", "a/b", "/etc", "a_b", "", "a\n"])
def test_no_text_steers_a_path(tmp_path: Path, text: str) -> None:
    for names in ((text, "main"), ("u1", text)):
        with pytest.raises(Refused, match="cannot name a directory"):
            ContainerDirectory(tmp_path, *names)
