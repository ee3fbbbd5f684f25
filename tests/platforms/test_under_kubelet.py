"""With the chart's default values, a pod gets exactly its card on each platform.

The kubelet, containerd and runc are real, and the agent runs as the chart's pod.
"""

import json

import pytest

from gpuslice.domain import names
from tests.platforms.hosts import (
    CARDS,
    GKE_DRIVER,
    HAMI_FILE,
    HAMI_IMAGE,
    MOUNTS_ONLY,
    OPERATOR_CONFIG,
    OPERATOR_DRIVER,
    OPERATOR_TOOLKIT,
    HostFiles,
)
from tests.platforms.site import Site
from tests.support.kubelet import NodeSetup
from tests.support.standin_mps import StandInMps
from tests.support.versions import OLDEST
from tests.support.wait import eventually

THIRTY = {names.GPU: 30}
CONTROL = ["/dev/nvidia-uvm", "/dev/nvidiactl"]


def with_card(minor, library="/usr/lib/libcuda.so.1"):
    return sorted([*CONTROL, f"/dev/nvidia{minor}", library])


@pytest.fixture
def files(socket_dir):
    (socket_dir / "files").mkdir()
    return HostFiles(socket_dir / "files")


@pytest.mark.parametrize("version", [OLDEST])
def test_a_new_node_under_the_gpu_operator(stack, start_node, files, version):
    site = Site(stack, start_node(NodeSetup(version=version, reads_cdi=True)))
    host = HostFiles(site.node.path("/"))
    site.install()
    assert "cannot start NVML" in eventually(lambda: site.details()["findings"], 60)[0]

    host.driver(OPERATOR_DRIVER)
    eventually(lambda: site.details()["attachment"]["problem"], 30)
    site.wait_for_slots("0")
    found = site.doctor()
    assert "real-node sells no card: there is no nvidia-ctk" in found["handover"]
    assert not found["cards"]

    host.toolkit(OPERATOR_TOOLKIT, OPERATOR_CONFIG)
    site.wait_for_slots()
    assert site.sees("thirty", THIRTY, CARDS[1]) == with_card(1)
    assert site.sees("nothing", env={names.VISIBLE_DEVICES_ENV: "all"}) == []
    assert "runtimeClassName" not in stack.pod("thirty")["spec"]

    found = site.doctor("--probe")
    assert found.pop("probe").startswith("warning: A pod on real-node saw exactly its card, but")
    assert "memory limits are not enforced (" in found.pop("limits")
    assert not any(found.values())

    host.driver(OPERATOR_DRIVER, version="580.1")
    assert site.sees("after", THIRTY, CARDS[0]) == with_card(0)
    spec = json.loads(host.path("/run/cdi/gpuslice.json").read_text())
    assert spec["containerEdits"]["mounts"][0]["hostPath"].endswith("libcuda.so.580.1")
    assert [device["name"] for device in spec["devices"]] == CARDS
    assert "the host's driver has been replaced" in site.node.fetch("http://127.0.0.1:8891/healthz")


def test_nvidia_as_the_default_runtime_and_a_library_from_its_image(
    stack, start_node, files, tmp_path
):
    files.driver()
    runtime = files.toolkit()
    node = start_node(NodeSetup(reads_cdi=True, nvidia_runtime=runtime, default_handler="nvidia"))
    node.load_image(HAMI_IMAGE, {HAMI_FILE: files.hami_core(tmp_path / "limit.so")})
    site = Site(stack, node)
    site.install("agent.isolation=hami-core")
    site.wait_for_slots()

    assert site.sees("thirty", THIRTY, CARDS[0]) == with_card(0)
    assert site.sees("nothing") == []
    assert site.details()["attachment"]["method"] == "cdi-cri"
    found = site.doctor("--probe", f"--node={node.name}")
    assert found["probe"] == ""
    assert "a pod with no request gets every card if its image sets" in found["handover"]
    assert not [it for it in stack.admin.list("/api/v1/pods") if "probe" in it["metadata"]["name"]]


def test_a_runtime_class_where_the_runtime_reads_no_cdi_and_the_kubelet_has_moved(
    stack, start_node, files
):
    files.driver(OPERATOR_DRIVER)
    runtime = files.toolkit(OPERATOR_TOOLKIT, OPERATOR_CONFIG)
    root = "/var/lib/k0s/kubelet"
    site = Site(stack, start_node(NodeSetup(nvidia_runtime=runtime, root_dir=root)))
    site.install()
    assert "agent.kubeletDir" in eventually(lambda: site.details()["attachment"]["problem"], 60)

    site.install(f"agent.kubeletDir={root}")
    site.wait_for_slots()
    assert site.sees("thirty", THIRTY, CARDS[1]) == with_card(1)
    assert stack.pod("thirty")["spec"]["runtimeClassName"] == "gpuslice-nvidia"
    assert site.sees("nothing", env={names.VISIBLE_DEVICES_ENV: "all"}) == []


def test_bottlerocket(stack, start_node, files):
    files.driver()
    runtime = files.toolkit(config=MOUNTS_ONLY)
    site = Site(stack, start_node(NodeSetup(nvidia_runtime=runtime, default_handler="nvidia")))
    site.install()
    site.wait_for_slots()
    assert site.sees("thirty", THIRTY, CARDS[1]) == with_card(1)
    assert site.sees("nothing", env={names.VISIBLE_DEVICES_ENV: "all"}) == []


def test_gke(stack, start_node, files):
    files.driver(GKE_DRIVER, libraries="lib64", dev_root="/")
    site = Site(stack, start_node(NodeSetup()))
    site.install()
    site.wait_for_slots()
    assert site.sees("thirty", THIRTY, CARDS[1]) == with_card(
        1, "/usr/local/nvidia/lib64/libcuda.so.1"
    )
    assert site.sees("nothing") == []
    assert "saw exactly its card" in site.doctor("--probe")["probe"]


def test_mps_shares_one_tmpfs_even_with_a_pod_that_mounts_its_own(stack, start_node, files):
    files.driver(OPERATOR_DRIVER)
    files.toolkit(OPERATOR_TOOLKIT, OPERATOR_CONFIG)
    StandInMps(files.path(f"{OPERATOR_DRIVER}/usr/bin"), driver=550, records="/var")
    site = Site(stack, start_node(NodeSetup(reads_cdi=True)))
    for component in ("mps", "agent"):
        site.install("agent.isolation=mps", component=component)
    site.wait_for_slots()
    site.node.path("/dev/shm/gpuslice-mps/cuda.shm.0").touch()

    seen = site.sees(
        "pytorch",
        THIRTY,
        CARDS[0],
        script="ls /dev/shm $CUDA_MPS_PIPE_DIRECTORY/control; echo end",
        spec={"volumes": [{"name": "shm", "emptyDir": {"medium": "Memory"}}]},
        volumeMounts=[{"name": "shm", "mountPath": "/dev/shm"}],
    )

    assert seen == ["/var/run/nvidia-mps/control", "/dev/shm:", "cuda.shm.0"]
