"""The agent's memory, and the time that it spends in Allocate, under a real kubelet. Needs root."""

import re
import sys
import tempfile
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path

import typer

from benchmarks.manifests import in_parallel
from benchmarks.measure import Targets, peak_megabytes
from gpuslice.domain import names
from gpuslice.sim.cluster import ControlPlane, free_port
from tests.accounts import install_accounts
from tests.support.cluster import NODES, PODS, install_device_crd
from tests.support.grants import bind, published_uuids, slice_limits
from tests.support.kubelet import KubeletNode, container, pod, why_no_kubelet
from tests.support.wait import eventually

CARDS = 8
_BUCKET = re.compile(
    r'^gpuslice_agent_allocate_seconds_bucket\{.*le="([^"]+)"\} (\d+)\.0$', re.MULTILINE
)


def main(bursts: int = 8, pods_per_burst: int = 40) -> None:
    if reason := why_no_kubelet():
        sys.exit(reason)
    with (
        tempfile.TemporaryDirectory() as logs,
        tempfile.TemporaryDirectory() as sockets,
        ControlPlane(Path(logs)) as plane,
    ):
        install_device_crd(plane.admin)
        install_accounts(plane.admin)
        with KubeletNode(plane, Path(sockets), Path(logs)) as node:
            listen = f"127.0.0.1:{free_port()}"
            agent = node.start_agent("--simulate", f"a100-80gb:{CARDS}", "--listen", listen)
            status = f"{NODES}/{node.name}"
            eventually(
                lambda: int(plane.admin.get(status)["status"]["allocatable"][names.GPU_SHARED])
            )
            for burst in range(bursts):
                _run_pods(node, [f"pod-{burst}-{at}" for at in range(pods_per_burst)])
            megabytes = peak_megabytes(agent.pid)
            with closing(HTTPConnection(listen)) as connection:
                connection.request("GET", "/metrics")
                metrics = connection.getresponse().read().decode()

    within = {1e3 * float(bound): int(calls) for bound, calls in _BUCKET.findall(metrics)}
    calls = max(within.values())
    shown = ", ".join(f"{count} within {ms:g} ms" for ms, count in within.items() if ms <= 100)
    print(f"{calls} calls of Allocate: {shown}")
    targets = Targets()
    p99 = min(ms for ms, count in within.items() if count >= 0.99 * calls)
    targets.at_most("ms within which 99% of calls end", p99, 50)
    targets.at_most("peak resident MB", megabytes, 150)
    targets.finish()


def _run_pods(node: KubeletNode, pod_names: list[str]) -> None:
    """Bind the pods all at once, wait until each has started, and delete them."""
    admin, cards = node.plane.admin, published_uuids(node.plane.admin, node.name)
    stored = [
        admin.create(PODS, pod(name, container("main", slice_limits(1024)))) for name in pod_names
    ]
    in_parallel(
        lambda at: bind(admin, stored[at], node.name, [cards[at % CARDS]]), range(len(stored))
    )
    eventually(lambda: all(node.output(name, "main") for name in pod_names), timeout=180)
    admin.delete(PODS, grace_seconds=1)
    eventually(lambda: not admin.list(PODS), timeout=180)


if __name__ == "__main__":
    typer.run(main)
