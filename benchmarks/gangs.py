"""Time a gang against as many single pods, through a real kube-apiserver and kube-scheduler.

The two take turns on one cluster. Each time runs from the first pod's creation to the last Binding.
"""

import statistics
import time
from typing import Annotated

import typer
import yaml

from benchmarks.manifests import add_nodes, all_reconciled, in_parallel, local_cluster, pod_manifest
from benchmarks.measure import Targets
from gpuslice.domain import names
from gpuslice.domain.quantity import GI
from gpuslice.sim.cluster import Admin
from gpuslice.sim.workload.trace import TraceNode, TracePod
from gpuslice_extender.scheduler_config import scheduler_config
from tests.support.cluster import PODS

POD = TracePod(gpus=1, core=100, memory=100, cpu_millis=4_000, ram_bytes=16 * GI)


def main(
    pods: int = 200,
    nodes: Annotated[list[int], typer.Option(help="Repeat it for several clusters.")] = [50, 500],  # noqa: B006
    rounds: int = 5,
) -> None:
    targets = Targets()
    for count in nodes:
        singles, gang = _measure(count, pods, rounds)
        print(
            f"{count} nodes: {pods} single pods in {singles:.1f} s, a gang of them in {gang:.1f} s"
        )
        targets.at_most(
            f"the gang's time over the single pods' on {count} nodes", gang / singles, 2
        )
    targets.finish()


def _measure(nodes: int, pods: int, rounds: int) -> tuple[float, float]:
    """The median seconds for single pods, and for a gang."""
    with local_cluster() as stack:
        admin = stack.plane.admin
        shape = {"model": "A100", "gpus": 8, "cpu_millis": 96_000, "ram_bytes": 768 * GI}
        add_nodes(admin, (TraceNode(name=f"node-{at}", **shape) for at in range(nodes)))
        stack.start("reconciler").wait_until(lambda: all_reconciled(admin), 600)
        stack.start_extender()
        config = scheduler_config(f"http://127.0.0.1:{stack.extender_port}")
        stack.plane.start_scheduler(yaml.safe_dump(config))
        _bind(admin, "warm-up", pods, as_gang=False)
        times = [
            [_bind(admin, f"round-{at}-{int(it)}", pods, as_gang=it) for it in (False, True)]
            for at in range(rounds)
        ]
    singles, gang = map(statistics.median, zip(*times, strict=True))
    return singles, gang


def _bind(admin: Admin, name: str, pods: int, *, as_gang: bool) -> float:
    manifests = [pod_manifest(f"{name}-{at}", POD) for at in range(pods)]
    for manifest in manifests if as_gang else ():
        manifest["metadata"]["annotations"] = {names.GANG_NAME: name, names.GANG_SIZE: str(pods)}
    started = time.monotonic()
    in_parallel(lambda manifest: admin.create(PODS, manifest), manifests)
    while admin.list(f"{PODS}?limit=1&fieldSelector=spec.nodeName="):
        time.sleep(0.1)
    seconds = time.monotonic() - started
    admin.delete(PODS)
    time.sleep(3)  # For every watch to see them go.
    return seconds


if __name__ == "__main__":
    typer.run(main)
