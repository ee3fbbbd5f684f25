"""What each library's containers are given."""

import mmap
import struct
from pathlib import Path

import msgspec
import pytest

from gpuslice.domain import names
from gpuslice.domain.allocation import Grant, Slice
from gpuslice.domain.demand import Role
from gpuslice.domain.errors import UserError
from gpuslice.domain.inventory import Gpu
from gpuslice.domain.quantity import GI
from gpuslice_nodeagent.isolation import vgpu_config
from gpuslice_nodeagent.isolation.directories import ContainerDirectory
from gpuslice_nodeagent.isolation.hami_core import HamiCore
from gpuslice_nodeagent.isolation.manager import (
    IsolationManager,
    exemption_of,
    hides_rest_of_card,
    provider_of,
)
from gpuslice_nodeagent.isolation.means import Choice
from gpuslice_nodeagent.isolation.vgpu_manager import VgpuManager
from gpuslice_nodeagent.kubelet.checkpoint import CheckpointEntry
from gpuslice_nodeagent.kubelet.plugin import Refused
from gpuslice_nodeagent.node.latest import Latest
from gpuslice_nodeagent.pods.node_pod import NodePod
from gpuslice_nodeagent.settings.isolation import IsolationSettings
from tests.support.libraries import idle_library

CURRENT_VGPU = "vgpu config header mismatch"
CACHE = "/usr/local/vgpu/gpuslice.cache"
GPUS = [
    Gpu(uuid="GPU-a", minor=0, memory_bytes=80 * GI, bus_id="0000:8a:00.0"),
    Gpu(uuid="GPU-b", minor=1, memory_bytes=16 * GI, bus_id="0000:0f:00.0"),
]
GRANT = Grant("main", Role.APP, (Slice("GPU-a", 25, 20 * GI), Slice("GPU-b", 25, 4 * GI)))


def stored(uid: str = "u1", labels=(), **container: object) -> NodePod:
    metadata = {"uid": uid, "name": "p", "namespace": "ns", "labels": dict(labels)}
    spec = {"containers": [{"name": "main", **container}]}
    return msgspec.convert({"metadata": metadata, "spec": spec}, NodePod)


def isolation(state: Path, name: str, content: str = "one", **settings: bool) -> IsolationManager:
    library = idle_library(state / "installed.so", content)
    provider = (
        VgpuManager(library, state, cgroup_v2=True)
        if name == "vgpu-manager"
        else HamiCore(library, state, asked_for=name != "auto")
    )
    chosen = Latest(Choice(provider))
    return IsolationManager(
        IsolationSettings(provider=name, **settings), chosen, state / "containers", {}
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
    assert writable == {"/usr/local/vgpu/gpuslice.cache", "/tmp/vgpulock"}


async def test_an_upgrade_leaves_a_running_containers_library_alone(tmp_path: Path) -> None:
    old = await isolation(tmp_path, "hami-core", "one").container_edits(stored(), GRANT, GPUS)
    mounted = host_paths(old)["/usr/local/vgpu/libvgpu.so"]
    with mounted.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as mapped:
        upgraded = isolation(tmp_path, "hami-core", "two")
        new = await upgraded.container_edits(stored("u2"), GRANT, GPUS)
        await upgraded.before_start(stored(), GRANT, GPUS, provider_of(entry(old)))
        assert mapped[:] == mounted.read_bytes()
        assert b"\0one\0" in mapped[:]
    assert b"\0two\0" in host_paths(new)["/usr/local/vgpu/libvgpu.so"].read_bytes()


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
        isolation(tmp_path, "vgpu-manager", "/etc/vgpu-manager/.host_cgroup")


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


@pytest.mark.parametrize(
    ("container", "why"),
    [
        ({"env": [{"name": "CUDA_DISABLE_CONTROL", "value": "True"}]}, "sets CUDA_DISABLE_CONTROL"),
        ({"env": [{"name": "CUDA_DEVICE_SM_LIMIT"}]}, "sets CUDA_DEVICE_SM_LIMIT"),
        ({"volumeMounts": [{"mountPath": "/etc/"}]}, "mounts a volume at /etc"),
        ({"volumeMounts": [{"mountPath": "/usr/local"}]}, "mounts a volume at /usr/local"),
        ({"volumeMounts": [{"mountPath": "/overrideEnv"}]}, "mounts a volume at /overrideEnv"),
    ],
)
async def test_under_auto_the_library_gives_way_and_says_why(tmp_path: Path, container, why):
    pod, auto = stored(**container), isolation(tmp_path, "auto")
    reply = await auto.container_edits(pod, GRANT, GPUS)
    assert (reply.mounts, reply.envs, hides_rest_of_card(reply)) == ([], {}, False)
    assert exemption_of(entry(reply)) == why
    await auto.before_start(pod, GRANT, GPUS, provider_of(entry(reply)))


async def test_under_auto_whole_cards_and_too_many_cards_get_no_library(tmp_path: Path) -> None:
    async def exemption(count, size):
        gpus = [Gpu(uuid=str(at), minor=at, memory_bytes=16 * GI) for at in range(count)]
        grant = Grant("main", Role.APP, tuple(Slice(gpu.uuid, 50, size) for gpu in gpus))
        return exemption_of(entry(await auto.container_edits(stored(), grant, gpus)))

    auto = isolation(tmp_path, "auto")
    assert await exemption(2, 16 * GI) == "has all the memory of its cards"
    assert await exemption(17, GI) == "has more than 16 cards"
    assert await exemption(16, 16 * GI - 1) == ""


async def test_under_auto_nothing_is_mounted_inside_a_volume_or_shared_or_throttled(tmp_path: Path):
    auto = isolation(tmp_path, "auto")
    plain = await auto.container_edits(stored(), GRANT, GPUS)
    assert all("u1_main" in path.parts for path in host_paths(plain).values())
    assert plain.envs["CUDA_DEVICE_SM_LIMIT"] == "0"
    volumes = [{"mountPath": path} for path in ("/tmp", "/run", "/etc/app")]
    reply = await auto.container_edits(stored(volumeMounts=volumes), GRANT, GPUS)
    assert host_paths(plain).keys() - host_paths(reply) == {"/tmp/vgpulock", "/var/run/gpuslice"}

    asks = stored(labels={names.ISOLATION_PROVIDER: "hami-core"})
    assert (await auto.container_edits(asks, GRANT, GPUS)).envs["CUDA_DEVICE_SM_LIMIT"] == "25"


async def test_a_restart_empties_scratch_without_following_links(tmp_path: Path) -> None:
    hami = isolation(tmp_path, "auto")
    reply = await hami.container_edits(stored(), GRANT, GPUS)
    locks, cache = (host_paths(reply)[it] for it in ("/tmp/vgpulock", CACHE))
    (locks / "link").symlink_to(tmp_path / "library")
    cache.write_text("the last run's processes")

    await hami.before_start(stored(), GRANT, GPUS, provider_of(entry(reply)))

    assert not list(locks.iterdir())
    assert (cache.read_text(), cache.stat().st_mode & 0o777) == ("", 0o666)
    assert (tmp_path / "library" / "libvgpu.so").exists()


@pytest.mark.parametrize("text", ["..", "a/b", "/etc", "a_b", "", "a\n"])
def test_no_text_steers_a_path(tmp_path: Path, text: str) -> None:
    for parts in ((text, "main"), ("u1", text)):
        with pytest.raises(Refused, match="cannot name a directory"):
            ContainerDirectory(tmp_path, *parts)
