"""Which means `auto` takes, and what counts as evidence that a container is held."""

import asyncio
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest

from gpuslice.domain.allocation import Slice
from gpuslice.domain.inventory import Share
from gpuslice.domain.quantity import GI
from gpuslice_nodeagent.hardware import memory_limits
from gpuslice_nodeagent.hardware.backend import BackendError
from gpuslice_nodeagent.hardware.nvml import NvmlBackend
from gpuslice_nodeagent.inventory.monitor import Monitor
from gpuslice_nodeagent.isolation.directories import ContainerDirectory
from gpuslice_nodeagent.isolation.driver import DriverLimits
from gpuslice_nodeagent.isolation.elf import SharedLibrary
from gpuslice_nodeagent.isolation.evidence import Evidence
from gpuslice_nodeagent.isolation.hami_core import without_side_effects
from gpuslice_nodeagent.isolation.means import Means
from gpuslice_nodeagent.isolation.provider import IsolatedContainer
from gpuslice_nodeagent.kubelet.checkpoint import CheckpointEntry
from gpuslice_nodeagent.metering.reading import CardReading, MeteredContainer, Reading
from gpuslice_nodeagent.node.latest import Latest
from gpuslice_nodeagent.pods.node_pod import NodePod
from gpuslice_nodeagent.settings.agent import AgentSettings
from gpuslice_nodeagent.settings.isolation import IsolationSettings
from gpuslice_nodeagent.settings.metering import MeterSettings
from tests.platforms.hosts import HostFiles
from tests.support.wait import eventually_async

OLD_DRIVER = "a driver before 615 has no memory limits"
KEY, CONTAINER_ID = ("u1", "main"), "c" * 64


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    files = HostFiles(tmp_path_factory.mktemp("host"))
    files.driver()
    return files


def pod(**status):
    metadata = {"uid": "u1", "name": "p", "namespace": "ns"}
    metadata["ownerReferences"] = [{"kind": "DaemonSet", "name": "gpuslice-library", "uid": "d"}]
    statuses = [{"name": "main", **status}]
    return msgspec.convert(
        {"metadata": metadata, "status": {"containerStatuses": statuses}}, NodePod
    )


class Node:
    """One whose driver has no limits of its own."""

    def __init__(self, tmp_path):
        self.library = tmp_path / "libvgpu.so"
        self.pods = SimpleNamespace(live=Latest({}), synced=asyncio.Event())
        self.pods.synced.set()
        self.driver = SimpleNamespace(name="driver", problem=OLD_DRIVER)
        self.driver.prove = lambda: asyncio.sleep(0)
        isolation = IsolationSettings(library=self.library)
        settings = AgentSettings(node_name="n", isolation=isolation, scan_seconds=0.05)
        self.means = Means(settings, tmp_path / "state", self.pods, self.driver, None)

    def library_pod_waits(self, reason):
        waiting = pod(state={"waiting": {"reason": reason}})
        self.pods.live.set({"u1": SimpleNamespace(stored=waiting)})

    @property
    def chosen(self):
        return self.means.chosen.value


@pytest.fixture
def node(tmp_path, host, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(host.path("/usr/lib64")))
    return Node(tmp_path)


@pytest.mark.parametrize(
    ("build", "why"),
    [
        ("-DNEW_GLIBC", "would stop images with a glibc before 2.34"),
        ("-lm", "would stop images that lack libm.so.6"),
        ("-DMISSING_SYMBOL", "undefined symbol: _dl_sym"),
        ("-Dstandin_limit=unused", "it caught no call to the driver"),
        ("text", "it is not a shared library"),
        ("cut short", "it is not a shared library"),
        ("absent", "HAMi-core is not at /"),
    ],
)
async def test_a_library_that_could_stop_a_container_is_not_used(node, host, build, why):
    if build.startswith("-"):
        host.hami_core(node.library, build)
    elif build == "text":
        node.library.write_text("<html>Not found</html>")
    elif build == "cut short":
        node.library.write_bytes(host.hami_core(node.library).read_bytes()[:5000])
    await node.means.prepare()
    assert (node.chosen.name, node.chosen.proven) == ("none", False)
    assert node.chosen.note.startswith(f"{OLD_DRIVER}, and ")
    assert why in node.chosen.note


async def test_a_new_node_waits_for_the_library_only_while_it_is_pulled(node, host):
    node.library_pod_waits("ContainerCreating")
    await node.means.prepare()
    running = asyncio.create_task(node.means.run())
    await asyncio.sleep(0.1)
    assert node.means.why_unsettled().endswith("HAMi-core's image is being pulled")

    node.library_pod_waits("ImagePullBackOff")
    await eventually_async(node.means.settled.is_set)
    assert node.chosen.note.endswith("pod ns/p cannot pull HAMi-core's image")

    host.hami_core(node.library.with_name("new")).rename(node.library)
    await eventually_async(lambda: node.chosen.proven)
    assert (node.chosen.name, node.chosen.note) == ("hami-core", OLD_DRIVER)

    node.driver.problem = ""
    await eventually_async(lambda: (node.chosen.name, node.chosen.note) == ("driver", ""))
    running.cancel()


def test_the_library_stops_no_program_that_cannot_find_the_driver(host, tmp_path):
    built, given = host.hami_core(tmp_path / "built.so"), tmp_path / "given.so"
    given.write_bytes(without_side_effects(built.read_bytes()))
    codes = [
        subprocess.run(["/bin/sh", "-c", ":"], env={"LD_PRELOAD": it}, check=False).returncode
        for it in (built, given)
    ]
    assert codes == [127, 0]
    # Docker's busybox has glibc, and no libdl.
    assert set(SharedLibrary(given.read_bytes()).needed) == {"libc.so.6"}


async def test_only_a_process_with_the_library_at_work_is_evidence(host, tmp_path, request):
    def start(**env):
        program = (
            "import ctypes as c; c.CDLL('libcuda.so.1').cuDriverGetVersion(c.byref(c.c_int()))"
        )
        child = subprocess.Popen(
            [sys.executable, "-ISuc", f"{program}; print(); input()"],
            env={"LD_LIBRARY_PATH": host.path("/usr/lib64"), **env},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        request.addfinalizer(lambda: child.communicate(b"\n"))
        child.stdout.readline()
        return child.pid

    async def held(*pids, container_id=CONTAINER_ID, used=GI):
        running = pod(containerID=f"containerd://{container_id}")
        container = MeteredContainer(running, "main", (Slice("A", 0, GI),))
        card = CardReading(True, {KEY: Share(0, used)}, pids={KEY: list(pids)})
        reading = Reading(1, {KEY: container}, {"A": card})
        entry = CheckpointEntry(*KEY, frozenset(), {"gpuslice.io/isolation": "hami-core"})
        await evidence.update(reading, [entry])
        return evidence.held.get(KEY)

    evidence = Evidence(DriverLimits(None, MeterSettings()), Path("/proc"))
    library, cache = host.hami_core(tmp_path / "libvgpu.so"), tmp_path / "gpuslice.cache"
    under, without = start(LD_PRELOAD=library, CUDA_DEVICE_MEMORY_SHARED_CACHE=cache), start()
    assert [await held(), await held(2**22 + 1), await held(under)] == [None, None, True]
    assert [await held(), await held(under, without), await held(under)] == [True, False, False]
    assert await held(under, container_id="d" * 64, used=2 * GI) is True
    assert await held(under, container_id="d" * 64, used=2 * GI + 1) is False


class Cgroups:
    """Plain folders, laid out as under systemd, and a record of the limits that are set."""

    def __init__(self, tmp_path, nvml):
        self.root, self.proc, self.limits = tmp_path / "cgroup", tmp_path / "proc", {}
        self.add("agent.scope", os.getpid())
        (self.root / "cgroup.controllers").touch()
        nvml.add("GPU-a", "NVIDIA L4", 0, 7, 24 * GI)
        self.backend = NvmlBackend()
        self.backend.open()
        self.monitor = Monitor(self.backend, AgentSettings(node_name="n"))
        settings = MeterSettings(proc_root=self.proc, cgroup_root=self.root)
        self.driver = DriverLimits(self.monitor, settings)

    def add(self, name, pid, mounted=""):
        (group := self.root / "kubepods.slice" / name).mkdir(parents=True)
        (self.proc / str(pid)).mkdir(parents=True)
        (self.proc / str(pid) / "mountinfo").write_text(f"1 2 8:1 {mounted} /run/gpuslice ro\n")
        (group / "cgroup.procs").write_text(f"{pid}\n")
        return group

    def hold(self, uuid, group, size):
        if "refused" in str(group):
            raise BackendError("the driver refuses a memory limit (Not Found)")
        self.limits[group] = size


@pytest.fixture
async def cgroups(tmp_path, nvml):
    cgroups = Cgroups(tmp_path, nvml)
    await cgroups.monitor.scan()
    yield cgroups
    cgroups.backend.close()


async def test_a_driver_without_limits_and_cgroup_v1_are_named(cgroups):
    await cgroups.driver.prove()
    assert cgroups.driver.problem == OLD_DRIVER
    (cgroups.root / "cgroup.controllers").unlink()
    await cgroups.driver.prove()
    assert cgroups.driver.problem == "the driver's limits need cgroup v2"


async def test_a_container_is_limited_before_its_pod_names_it(cgroups, monkeypatch, tmp_path):
    monkeypatch.setattr(memory_limits, "hold", cgroups.hold)
    await cgroups.driver.prove()
    assert (cgroups.driver.problem, *cgroups.limits.values()) == ("", memory_limits.UNLIMITED)
    cgroups.limits.clear()
    slices, own = [Slice("GPU-a", 0, 6 * GI + 5)], "/state/containers/u1_main/limits"
    cgroups.add(f"crio-{'a' * 64}.scope", 1, own)
    running = asyncio.create_task(cgroups.driver.run())

    directory = ContainerDirectory(tmp_path, *KEY)
    await cgroups.driver.check(IsolatedContainer(pod().metadata, "main", slices, directory))
    cgroups.add(f"crio-{'b' * 64}.scope", 2, "/state/containers/u1_main-2/limits")
    leaf = cgroups.add(f"crio-{CONTAINER_ID}.scope/container", 3, own)

    await eventually_async(lambda: cgroups.limits == {leaf.parent: 6 * GI, leaf: 6 * GI})
    running.cancel()

    cgroups.add(f"refused/{'e' * 64}", 4)
    held = await cgroups.driver.held(dict.fromkeys((CONTAINER_ID, "e" * 64, "ended"), slices))
    assert held == {CONTAINER_ID: True, "e" * 64: False}
    assert cgroups.driver.problem.startswith("the driver refuses")
