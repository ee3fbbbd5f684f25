"""Burst and resize under a real kubelet, with every component, and limits read from inside."""

import json
import struct
import subprocess
import sys
from pathlib import Path

import pytest

from gpuslice.domain import names
from gpuslice.domain.quantity import GI
from tests.evictions.scene import recorded
from tests.kubelet.test_limits import Machine
from tests.stack import Stack, limits
from tests.support.cluster import PODS
from tests.support.kubelet import NodeSetup, container, pod
from tests.support.libraries import idle_library
from tests.support.wait import eventually

CACHE = "/usr/local/vgpu/gpuslice.cache"


class Card(Machine):
    """The node's only one, of 15Gi, under HAMi-core."""

    def __init__(self, kubelet, stack: Stack, tmp_path: Path) -> None:
        super().__init__(kubelet, tmp_path)
        self.stack = stack
        stack.start("reconciler")
        kubelet.start_agent(
            *("--simulate=t4:1", f"--simulate-conditions={self._conditions}"),
            *("--meter-seconds=0.2", "--grace-seconds=1", "--isolation=hami-core"),
            f"--isolation-library={idle_library(self.library, 'hami')}",
        )
        stack.start_webhook()
        stack.start_scheduling()
        eventually(
            lambda: (self.offered(names.GPU), self.offered(names.GPU_SHARED)) == ("100",) * 2
        )

    def submit(self, name: str, size: str, limit: str = "") -> None:
        manifest = pod(name, container("main", limits(memory=size)))
        manifest["metadata"]["annotations"] = {names.MEMORY_LIMIT: limit} if limit else {}
        self.admin.create(PODS, manifest)

    def start(self, name: str, size: str, limit: str = "") -> int:
        self.submit(name, size, limit)
        self.wait_for(name)
        # As the library does at a program's first call.
        self.inside(name, CACHE).write_bytes(struct.pack("=3I", 19920718, 1, 2).ljust(4096, b"\0"))
        return self.kubelet.pid(name)

    def wait_for(self, name: str) -> None:
        eventually(lambda: self.pod(name)["status"]["phase"] == "Running", 60)

    def limit(self, name: str) -> float:
        return struct.unpack_from("=Q", self.inside(name, CACHE).read_bytes(), 1600)[0] / GI

    def gpuslice(self, *arguments: str) -> str:
        kubeconfig = f"--kubeconfig={self.kubelet.plane.kubeconfig}"
        command = [sys.executable, "-m", "gpuslice", *arguments, kubeconfig]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        return f"{done.returncode} {done.stdout}{done.stderr}"


@pytest.fixture
def card(start_node, tmp_path: Path):
    kubelet = start_node(NodeSetup())
    with Stack(kubelet.plane, tmp_path) as stack:
        yield Card(kubelet, stack, tmp_path)


def test_a_limit_follows_what_is_free_and_a_burst_goes_before_the_newcomer_starts(card) -> None:
    pid = card.start("wavy", "3Gi", "12Gi")
    assert "_LIMIT_0=12288m" in card.inside("wavy", "/overrideEnv").read_text()
    eventually(lambda: card.limit("wavy") == 12)
    card.start("calm", "5Gi")
    # 1Gi is kept for the context that the library may not see.
    eventually(lambda: card.limit("wavy") == 9)

    card.load([(pid, 9 * GI, 0)])
    eventually(lambda: '"limitBytes"' in json.dumps(card.details()))
    card.submit("newcomer", "6Gi")
    card.wait_for("newcomer")
    assert sorted(it["metadata"]["name"] for it in card.admin.list(PODS)) == ["calm", "newcomer"]
    assert recorded(card.admin) == ["wavy"] and not card.stack.events("GpuMemoryOverGrant")
    (message,) = card.stack.events("BurstEnded")
    assert "beyond its request, which pod default/newcomer needs" in message


def test_a_running_slice_grows_and_gives_memory_back(card) -> None:
    pid = card.start("notebook", "10Gi")
    said = card.gpuslice("resize", "notebook", "--memory=12Gi")
    assert said.startswith("0 container main of pod default/notebook now has 12Gi")
    assert card.limit("notebook") == 12
    said = card.gpuslice("resize", "notebook", "--core=50")
    assert said.startswith("1 ") and "HAMi-core reads its compute limit only when" in said

    card.load([(pid, 8 * GI, 0)])
    said = card.gpuslice("resize", "notebook", "--memory=4Gi", "--wait=0")
    assert "It keeps 12Gi until" in said
    eventually(lambda: card.limit("notebook") == 8)
    # By the two pods' specs, the node has too little.
    card.submit("next", "11Gi")
    card.stack.why_waiting("next")
    card.load([(pid, 3 * GI, 0)])
    card.wait_for("next")
    assert (card.limit("notebook"), card.kubelet.pid("notebook")) == (4, pid)
    assert "findings" not in card.details()
