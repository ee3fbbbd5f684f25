"""The test node itself."""

from pathlib import Path

import pytest

from tests.support.cluster import PODS
from tests.support.kubelet import KubeletNode, container, pod
from tests.support.versions import NEWEST
from tests.support.wait import eventually


@pytest.mark.parametrize("version", [NEWEST])
def test_a_pod_runs_apart_from_the_host(kubelet: KubeletNode) -> None:
    script = "busybox readlink /proc/self/ns/net"
    kubelet.plane.admin.create(
        PODS, pod("hello", container("main", script=script), nodeName=kubelet.name)
    )

    network = eventually(lambda: kubelet.output("hello", "main"), timeout=60).strip()

    assert network.startswith("net:")
    assert network != str(Path("/proc/self/ns/net").readlink())
