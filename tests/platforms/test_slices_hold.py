"""With the chart's default values, a program is refused memory past its slice, and its neighbour
runs on. The kubelet, containerd, runc and the cgroups are real."""

import json
import re
from pathlib import Path

import pytest

from gpuslice.domain import names
from gpuslice.domain.quantity import GI
from tests.platforms.hosts import CARDS, HAMI_FILE, HAMI_IMAGE, HostFiles
from tests.platforms.site import Site
from tests.platforms.standin_toolkit import DRIVER_STATE
from tests.support import kubelet as real
from tests.support.cluster import PODS
from tests.support.image import PYTHON_IMAGE
from tests.support.kubelet import NodeSetup
from tests.support.wait import eventually

# It takes all that it can get, as TensorFlow does, once the test lets it.
PROGRAM = """
import ctypes, json, os, signal, time
while not os.path.exists("/go"):
    time.sleep(0.05)
os.umask(0o027)
caught = []
signal.signal(signal.SIGUSR2, lambda *_: caught.append(1))
cuda, ref = ctypes.CDLL("libcuda.so.1"), ctypes.byref
context, free, total = ctypes.c_void_p(), ctypes.c_size_t(), ctypes.c_size_t()
cuda.cuInit(0), cuda.cuDevicePrimaryCtxRetain(ref(context), 0), cuda.cuCtxSetCurrent(context)
cuda.cuMemGetInfo_v2(ref(free), ref(total))
taken = 0
while not cuda.cuMemAlloc_v2(ref(free), ctypes.c_size_t(1 << 30)):
    taken += 1
signal.raise_signal(signal.SIGUSR2)
fraction = round(float(os.environ["GPUSLICE_MEMORY_FRACTION"]) * total.value / (1 << 30))
unchanged = os.umask(0o027) == 0o027 and caught == [1]
print(json.dumps({"taken": taken, "fraction": fraction, "unchanged": unchanged}), flush=True)
time.sleep(3600)
"""


class Programs:
    def __init__(self, site):
        self._site, self._node = site, site.node

    def start(self, name, gibibytes, card=CARDS[0], **env):
        main = real.container("main", {names.GPU_MEMORY: gibibytes * GI})
        main |= {"image": PYTHON_IMAGE, "command": ["python3", "-IS", "-c", PROGRAM]}
        main["env"] = [{"name": key, "value": value} for key, value in env.items()]
        manifest = real.pod(name, main)
        manifest["metadata"]["annotations"] = {names.INCLUDE_UUIDS: card}
        self._site.admin.create(PODS, manifest)

    def enforcement(self, name):
        annotations = self._site.stack.pod(name)["metadata"]["annotations"]
        return json.loads(annotations["gpuslice.io/enforcement"])["containers"]["main"]

    def result(self, name):
        eventually(lambda: self._site.stack.pod(name)["status"]["phase"] == "Running", 60)
        Path(f"/proc/{self._node.pid(name)}/root/go").touch()
        # A library may print a line of its own when it refuses.
        return json.loads(
            eventually(lambda: re.findall("{.*", self._node.output(name, "main"))[0], 30)
        )


def held_to(gibibytes):
    return {"taken": gibibytes, "fraction": gibibytes, "unchanged": True}


@pytest.fixture
def files(socket_dir):
    (socket_dir / "files").mkdir()
    files = HostFiles(socket_dir / "files")
    files.toolkit()
    files.driver_state()
    return files


def test_by_the_drivers_own_limit(stack, start_node, files):
    files.driver(version="615.1")
    site = Site(stack, start_node(NodeSetup(reads_cdi=True)))
    # Where the host still has cgroup v1, its v2 tree is one level down.
    unified = Path("/sys/fs/cgroup/unified")
    site.install(*[f"agent.extraArgs={{--cgroup-root={unified}}}"] * unified.exists())
    site.wait_for_slots()
    shown = site.details()["enforcement"]
    assert (shown["provider"], shown["memory"], shown["note"]) == ("driver", "enforced", "")

    programs = Programs(site)
    programs.start("greedy", 6, NVIDIA_GPU_MEMORY_LIMIT="24000", CUDA_DISABLE_CONTROL="true")
    programs.start("neighbour", 18)
    for name in ("greedy", "neighbour"):
        eventually(lambda name=name: programs.enforcement(name)["memory"] == "enforced", 60)
    assert programs.result("greedy") == held_to(6)
    assert programs.result("neighbour") == held_to(18)

    # What someone else sets is put right, and no soft limit is left in the parents.
    container = stack.pod("greedy")["status"]["containerStatuses"][0]["containerID"]
    limit = site.node.path(f"{DRIVER_STATE}/{container.rpartition('/')[2]}.0")
    limit.write_text(f"{24 * GI} {GI}\n")
    eventually(lambda: limit.read_text().split() == [str(6 * GI), "0"])

    found = site.doctor("--probe")
    assert found["probe"] == found["limits"] == ""


def test_by_hami_core_once_its_image_can_be_pulled(stack, start_node, files, tmp_path):
    files.driver()
    library = files.hami_core(tmp_path / "libvgpu.so")
    site = Site(stack, start_node(NodeSetup(reads_cdi=True)))
    site.deliver_library("image.pullPolicy=Never")
    site.install()
    site.wait_for_slots()
    assert "/library cannot pull HAMi-core's image" in site.doctor()["limits"]

    site.node.load_image(HAMI_IMAGE, {HAMI_FILE: library})
    site.deliver_library()
    eventually(lambda: site.details()["enforcement"]["memory"] == "enforced", 60)
    programs = Programs(site)
    programs.start("greedy", 6)
    programs.start("neighbour", 18)
    programs.start("opted-out", 2, CARDS[1], CUDA_DISABLE_CONTROL="true")
    assert programs.result("greedy") == held_to(6)
    assert programs.result("neighbour") == held_to(18)
    assert site.doctor("--probe")["probe"] == ""

    assert programs.result("opted-out") == held_to(2) | {"taken": 24}
    assert programs.enforcement("opted-out")["note"] == "the container sets CUDA_DISABLE_CONTROL"
