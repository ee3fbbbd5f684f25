"""How long a pod that fits waits behind a burst of pods that do not, with a real kube-scheduler."""

import time

import typer
from msgspec.structs import replace

from benchmarks.manifests import add_nodes, all_reconciled, in_parallel, local_cluster, pod_manifest
from benchmarks.measure import Targets
from benchmarks.peers.work import nodes_of_eight, pod_of
from gpuslice.sim.cluster import Admin
from tests.support.cluster import PODS
from tests.support.wait import eventually

# So many pods that fit follow the burst, one after another.
PROBES = 4


def main(pods: int = 1_600, nodes: int = 50) -> None:
    ahead, behind = (_longest_wait(pods, nodes, *it) for it in (["--dedicated-scheduler"], []))
    print(f"the longest wait is {ahead:.1f} s, and {behind:.1f} s in kube-scheduler's queue")
    targets = Targets()
    targets.at_most("the wait over that in kube-scheduler's queue", ahead / behind, 0.25)
    targets.finish()


def _longest_wait(pods: int, nodes: int, *flags: str) -> float:
    with local_cluster() as stack:
        admin = stack.plane.admin
        add_nodes(admin, nodes_of_eight(nodes))
        stack.start("reconciler").wait_until(lambda: all_reconciled(admin), 600)
        stack.start_extender(*flags)
        stack.start_scheduler()
        _wait_of(admin, "warm-up")
        # No node has sixteen cards, and no two of these pods are alike.
        burst = [
            pod_manifest(f"huge-{at}", replace(pod_of(16), cpu_millis=1 + at)) for at in range(pods)
        ]
        in_parallel(lambda manifest: admin.create(PODS, manifest), burst)
        return max(_wait_of(admin, f"small-{at}") for at in range(PROBES))


def _wait_of(admin: Admin, name: str) -> float:
    started = time.monotonic()
    admin.create(PODS, pod_manifest(name, pod_of(percent=30)))
    eventually(lambda: admin.get(f"{PODS}/{name}")["spec"].get("nodeName"), 600)
    return time.monotonic() - started


if __name__ == "__main__":
    typer.run(main)
