"""The host as the agent finds it, and the CDI spec that it keeps there."""

import asyncio
import json
import os
from pathlib import Path

import pytest
from msgspec import structs

from gpuslice.domain.inventory import Mode
from gpuslice.domain.sharing import annotations as nos
from gpuslice.domain.sharing.geometry import Piece
from gpuslice_nodeagent.handover import cdi
from gpuslice_nodeagent.handover.controller import HandOverController
from gpuslice_nodeagent.hardware.backend import Scan
from gpuslice_nodeagent.hardware.mig import Instance
from gpuslice_nodeagent.hardware.simulated import SimulatedBackend
from gpuslice_nodeagent.host.driver import Driver, find_driver
from gpuslice_nodeagent.host.root import HostError, Root
from gpuslice_nodeagent.host.selinux import share_with_containers
from gpuslice_nodeagent.host.toolkit import Toolkit, find_toolkit
from gpuslice_nodeagent.inventory.monitor import Monitor
from gpuslice_nodeagent.kubelet.paths import KubeletPaths
from gpuslice_nodeagent.kubelet.plugin import Refused
from gpuslice_nodeagent.settings.agent import AgentSettings
from gpuslice_nodeagent.settings.handover import Platform
from tests.agent.harness import ScriptedKubelet, running_agent
from tests.platforms.hosts import OPERATOR_CONFIG, OPERATOR_DRIVER, OPERATOR_TOOLKIT, HostFiles
from tests.support.cluster import NODES

CONFIG = "/etc/nvidia-container-runtime/config.toml"


@pytest.fixture
def files(tmp_path):
    return HostFiles(tmp_path / "host", runs_at=tmp_path / "host")


def test_links_are_followed_within_the_host(files):
    files.path("/usr/lib/nvidia/current/real").touch()
    files.path("/etc/alternatives/it").symlink_to("../../../../usr/lib/nvidia/current/real")
    files.path("/usr/lib/x86_64-linux-gnu/libnvidia-ml.so.1").symlink_to("/etc/alternatives/it")
    files.path("/ours").symlink_to(__file__)
    files.path("/loop").symlink_to("/loop")
    host = Root(files.root)
    assert find_driver(host, Toolkit()) == Driver(libraries=Path("/usr/lib/x86_64-linux-gnu"))
    assert (host.find("/ours"), host.find("/loop")) == (None, None)


@pytest.mark.parametrize(
    ("root", "libraries"),
    [
        ("/run/nvidia/driver", "usr/lib/aarch64-linux-gnu"),
        ("/home/kubernetes/bin/nvidia", "lib64"),
        ("/", "usr/local/lib"),
        ("/", "usr/local/glibc/usr/lib"),
        ("/", "usr/lib/nvidia/tesla"),
        ("/opt/its own", "usr/lib64"),
    ],
)
def test_the_driver_is_found_on_each_platform(files, root, libraries):
    files.path(CONFIG).write_text('[nvidia-container-cli]\nroot = "/opt/its own"')
    files.path(f"{root}/{libraries}/libnvidia-ml.so.1").touch()
    host = Root(files.root)
    assert find_driver(host, find_toolkit(host)) == Driver(
        Path(root), Path("/"), Path("/", libraries)
    )


def test_the_toolkits_config_is_read_as_saved_or_named_as_bad(files):
    files.path(CONFIG).write_text(OPERATOR_CONFIG, "utf-8-sig", newline="\r\n")
    assert find_toolkit(Root(files.root)).cdi_mode
    files.path(CONFIG).write_text("accept-nvidia-visible-devices-as-volume-mounts = yes")
    with pytest.raises(HostError, match=f"{CONFIG}: .*line 1"):
        find_toolkit(Root(files.root))


def test_another_programs_spec_is_known_by_its_whole_kind(files):
    files.path("/etc/cdi/a.yaml").write_text("kind: management.nvidia.com/gpu\n")
    files.path("/var/run/cdi/b.json").write_text('{"kind":"example.com/gpu"}')
    kinds = ("management.nvidia.com/gpu", "example.com/gpu", "nvidia.com/gpu", "example.com/g")
    assert [cdi.has_spec(Root(files.root), kind) for kind in kinds] == [True, True, False, False]


def test_state_is_labelled_only_under_selinux(files, tmp_path, monkeypatch):
    labelled = {}
    monkeypatch.setattr(os, "setxattr", lambda path, _, label, **__: labelled.update({path: label}))
    (library := tmp_path / "state" / "library" / "copy").parent.mkdir(parents=True)
    library.touch()
    share_with_containers(Root(files.root), tmp_path / "state")
    assert not labelled

    files.path("/sys/fs/selinux/context").touch()
    share_with_containers(Root(files.root), tmp_path / "state")
    assert labelled.keys() == {library, library.parent, tmp_path / "state"}
    assert set(labelled.values()) == {b"system_u:object_r:container_file_t:s0\0"}


class Cards(SimulatedBackend):
    def __init__(self):
        super().__init__("node", "h100:2")
        self.gpus, self.xids = super().scan().gpus, ()

    def scan(self):
        return Scan(self.gpus, "1", xids=self.xids)


class Node:
    """A hand-over on a host whose programs run without a chroot, which would need root."""

    def __init__(self, files, monkeypatch):
        run, own = Root.run, Root(Path("/"))
        monkeypatch.setattr(
            Root,
            "run",
            lambda host, program, *rest, **env: run(own, host.find(program), *rest, **env),
        )
        monkeypatch.setattr(cdi, "_RETRY_SECONDS", 0)
        self.files, self.cards = files, Cards()
        self.a, self.b = (gpu.uuid for gpu in self.cards.gpus)
        files.driver(OPERATOR_DRIVER)
        files.toolkit(OPERATOR_TOOLKIT, OPERATOR_CONFIG)
        files.path("/var/run/cdi").mkdir()
        self.driver_lists({self.a: ["nvidia0"], self.b: ["nvidia1"]})
        settings = AgentSettings(
            node_name="node", host_root=files.root, platform=Platform.GPU_OPERATOR
        )
        self.monitor = Monitor(self.cards, settings)
        self.hand_over = HandOverController(settings, KubeletPaths(files.root), self.monitor)

    def driver_lists(self, devices):
        self.files.list_devices(OPERATOR_DRIVER, devices)

    async def on_sale(self):
        await self.monitor.scan()
        await self.hand_over.refresh()
        return [gpu.uuid for gpu in self.monitor.inventory.gpus if gpu.healthy]

    def spec(self):
        return json.loads(self.files.path("/var/run/cdi/gpuslice.json").read_text())


@pytest.fixture
def node(files, monkeypatch):
    return Node(files, monkeypatch)


async def test_the_spec_is_written_once_and_again_when_it_has_gone(node):
    assert await node.on_sale() == [node.a, node.b]
    path = node.files.path("/var/run/cdi/gpuslice.json")
    written = path.stat().st_ino, path.stat().st_mtime_ns
    await asyncio.gather(node.on_sale(), node.hand_over.before_start([node.a]))
    assert (path.stat().st_ino, path.stat().st_mtime_ns) == written
    path.unlink()
    await node.hand_over.before_start([node.a])
    assert node.spec()["kind"] == "gpuslice.io/gpu"


async def test_a_new_mig_instance_is_in_the_spec_before_its_container_starts(node):
    node.cards.gpus = (node.cards.gpus[0], structs.replace(node.cards.gpus[1], mode=Mode.MIG))
    await node.on_sale()
    caps = ["nvidia-caps/nvidia-cap12", "nvidia-caps/nvidia-cap13"]
    node.driver_lists({node.a: ["nvidia0"], "MIG-1": ["nvidia1", *caps]})
    instance = Instance(piece=Piece("7g.80gb", 0), gpu_instance=1, uuid="MIG-1")
    node.hand_over.instances.set({"MIG-1": instance})
    with pytest.raises(Refused, match=r"MIG-1 cannot be attached.*does not have it"):
        await node.hand_over.before_start(["MIG-1"])

    for name in caps:
        node.files.path(f"{OPERATOR_DRIVER}/dev/{name}").touch()
    await node.hand_over.before_start(["MIG-1"])
    assert [device["name"] for device in node.spec()["devices"]] == [node.a, "MIG-1"]

    # Made anew in another place, it has other device nodes under the same UUID.
    node.driver_lists({node.a: None})
    node.hand_over.instances.set({"MIG-1": structs.replace(instance, gpu_instance=2)})
    assert await node.on_sale() == [node.a, node.b]
    assert "MIG-1 cannot be attached" in node.monitor.inventory.findings[0]


async def test_cards_with_mig_on_and_nothing_cut_stay_ready_for_a_plan(node):
    node.cards.gpus = tuple(structs.replace(gpu, mode=Mode.MIG) for gpu in node.cards.gpus)
    node.driver_lists({})
    assert await node.on_sale() == [node.a, node.b]


async def test_a_lost_card_costs_the_others_nothing(node):
    node.cards.gpus = node.cards.gpus[1:]
    node.driver_lists({node.a: None, node.b: ["nvidia1"]})
    assert await node.on_sale() == [node.b]


async def test_a_container_can_restart_on_a_card_that_takes_no_new_pods(node):
    node.cards.xids = ((node.a, 94),)
    assert await node.on_sale() == [node.b]
    await node.hand_over.before_start([node.a])


async def test_an_outdated_spec_never_gives_a_container_anothers_card(node):
    await node.on_sale()
    node.driver_lists({node.a: None, node.b: None})
    first, second = node.cards.gpus
    node.cards.gpus = (structs.replace(first, minor=1), structs.replace(second, minor=0))
    assert await node.on_sale() == []
    assert "GPU is lost" in node.monitor.inventory.gpus[0].note

    node.driver_lists({node.a: ["nvidia1"], node.b: ["nvidia0"]})
    assert await node.on_sale() == [node.b, node.a]


async def test_the_node_that_cuda_needs_is_made(node):
    node.files.path(f"{OPERATOR_DRIVER}/dev/nvidia-uvm").unlink()
    await node.on_sale()
    assert "/dev/nvidia-uvm" in [it["path"] for it in node.spec()["containerEdits"]["deviceNodes"]]
    assert not node.monitor.inventory.findings


async def test_a_whole_agent_sells_an_instance_only_once_its_spec_has_it(
    node, control_plane, socket_dir
):
    annotations = nos.spec_patch({}, {1: {"7g.80gb": 1}}, 0) | {nos.SPEC_PLAN: "1"}
    metadata = {
        "name": "node",
        "labels": {nos.PARTITIONING_LABEL: "mig"},
        "annotations": annotations,
    }
    control_plane.admin.create(NODES, {"metadata": metadata})
    await (kubelet := ScriptedKubelet(socket_dir)).start()
    settings = AgentSettings(
        node_name="node",
        simulate="h100:2",
        kubelet_dir=socket_dir,
        host_root=node.files.root,
        platform=Platform.GPU_OPERATOR,
        scan_seconds=0.1,
        drain_seconds=0.1,
    )

    async def instance_offered():
        while True:
            for device, health in (await kubelet.device_lists.get()).items():
                if device.startswith("MIG-"):
                    return device, health

    async with running_agent(control_plane, settings), asyncio.timeout(40):
        instance, health = await instance_offered()
        assert health == "Unhealthy"
        caps = ["nvidia-caps/nvidia-cap12", "nvidia-caps/nvidia-cap13"]
        for name in caps:
            node.files.path(f"{OPERATOR_DRIVER}/dev/{name}").touch()
        node.driver_lists({node.a: ["nvidia0"], instance: ["nvidia1", *caps]})
        assert await instance_offered() == (instance, "Healthy")
    await kubelet.stop()
    assert [device["name"] for device in node.spec()["devices"]] == [node.a, instance]
