"""Replay a trace through a real kube-apiserver and kube-scheduler.

It runs once with our extender, and once with one that does nothing and leaves binding to
kube-scheduler. All pods exist before the scheduler starts, so that it never waits for work.
"""

import json
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer
import yaml

from benchmarks.manifests import add_nodes, all_reconciled, in_parallel, pod_manifest
from benchmarks.measure import Targets, cpu_seconds, openb, peak_megabytes
from benchmarks.null_extender import start_null_extender
from gpuslice.domain import names
from gpuslice.domain.placer import Placer
from gpuslice.domain.quantity import parse_quantity
from gpuslice.kube.api import Json
from gpuslice.sim.cluster import Child, ControlPlane
from gpuslice.sim.installation import Installation
from gpuslice.sim.packing.arrivals import arrivals, shuffled_nodes
from gpuslice.sim.packing.scheduler import Scheduler
from gpuslice.sim.packing.trace import CARD_BYTES, Trace, TraceNode, TracePod
from gpuslice_extender.scheduler_config import scheduler_config
from tests.support.cluster import PODS, install_device_crd

# Speed is taken over this part of the pods, as the rest wait for room more than for a decision.
TIMED_PART = 0.9
TIMEOUT_SECONDS = 1_800


def main(
    traces: Annotated[Path, typer.Argument(help="The directory of the openb CSV files.")],
    pod_list: str = "default",
    seed: int = 42,
) -> None:
    trace = openb(traces, pod_list)
    nodes, pods = shuffled_nodes(trace, seed), list(_up_to_full_load(trace, seed))
    simulator = Scheduler(nodes, Placer())
    simulated = sum(pod.volume for at, pod in enumerate(pods) if simulator.schedule(str(at), pod))

    with _cluster(nodes, pods) as stack:
        extender = stack.start_extender()
        scheduler = _start_scheduler(stack)
        bound = _bound_pods("gpuslice", stack.plane, scheduler, extender, len(pods))
        failed_binds = extender.output().count("bind failed")
    with (
        _cluster(nodes, pods) as stack,
        start_null_extender(stack.extender_port, stack.plane.directory) as extender,
    ):
        scheduler = _start_scheduler(stack, without=("bindVerb", "preemptVerb"))
        baseline = _bound_pods("do-nothing", stack.plane, scheduler, extender, len(pods))

    cores, memory = _granted(bound)
    real, simulated = cores.total() / trace.gpus, simulated / trace.gpus
    timed = round(TIMED_PART * min(len(bound), len(baseline)))
    ours, theirs = _rate(bound, timed), _rate(baseline, timed)
    print(f"allocation: {real:.2f}% in the cluster, {simulated:.2f}% in the simulator")
    print(f"pods bound a second: {ours:.1f}, and {theirs:.1f} with the do-nothing extender")
    targets = Targets()
    targets.at_most("points from the simulator", abs(real - simulated), 0.3)
    targets.at_most("percent of binds failed", 100 * failed_binds / (failed_binds + len(bound)), 1)
    oversold = sum(cores[card] > 100 or memory[card] > CARD_BYTES for card in cores)
    targets.at_most("cards oversold", oversold, 0)
    targets.at_least("speed against the do-nothing extender", ours / theirs, 0.8)
    targets.finish()


def _up_to_full_load(trace: Trace, seed: int) -> Iterator[TracePod]:
    volume = 0.0
    for pod in arrivals(trace, seed):
        if (volume := volume + pod.volume) > 100 * trace.gpus:
            return
        yield pod


def _name(index: int) -> str:
    # kube-scheduler queues the pods that it finds in the order of their names.
    return f"pod-{index:06}"


@contextmanager
def _cluster(nodes: Sequence[TraceNode], pods: Sequence[TracePod]) -> Iterator[Installation]:
    with (
        tempfile.TemporaryDirectory() as directory,
        ControlPlane(Path(directory)) as plane,
        Installation(plane, Path(directory)) as stack,
    ):
        install_device_crd(plane.admin)
        add_nodes(plane.admin, nodes)
        reconciler = stack.start("reconciler")
        manifests = (pod_manifest(_name(at), pod) for at, pod in enumerate(pods))
        in_parallel(lambda manifest: plane.admin.create(PODS, manifest), manifests)
        reconciler.wait_until(lambda: all_reconciled(plane.admin), TIMEOUT_SECONDS)
        yield stack


def _start_scheduler(stack: Installation, without: Sequence[str] = ()) -> Child:
    config = scheduler_config(f"http://127.0.0.1:{stack.extender_port}")
    for verb in without:
        del config["extenders"][0][verb]
    # The default of 50 requests a second would hold back the run in which kube-scheduler binds.
    config["clientConnection"] = {"qps": 1_000, "burst": 1_000}
    return stack.plane.start_scheduler(yaml.safe_dump(config))


def _bound_pods(
    label: str, plane: ControlPlane, scheduler: Child, extender: Child, count: int
) -> list[Json]:
    def last_is_decided() -> bool:
        time.sleep(1)
        return bool(plane.admin.get(f"{PODS}/{_name(count - 1)}")["status"].get("conditions"))

    before = cpu_seconds(extender.pid)
    scheduler.wait_until(last_is_decided, TIMEOUT_SECONDS)
    print(
        f"{label}: CPU a pod {1e3 * (cpu_seconds(extender.pid) - before) / count:.1f} ms in the "
        f"extender and {1e3 * cpu_seconds(scheduler.pid) / count:.1f} ms in kube-scheduler; "
        f"the extender peaked at {peak_megabytes(extender.pid):.0f} MB",
        flush=True,
    )
    waiting = None
    # Longer than kube-scheduler's longest back-off.
    while waiting != (waiting := len(plane.admin.list(f"{PODS}?fieldSelector=spec.nodeName="))):
        time.sleep(11)
    return [pod for pod in plane.admin.list(PODS) if pod["spec"].get("nodeName")]


def _granted(pods: Sequence[Json]) -> tuple[Counter[str], Counter[str]]:
    """Compute and memory by card, from the pods' annotations alone."""
    cores: Counter[str] = Counter()
    memory: Counter[str] = Counter()
    for pod in pods:
        if names.GPU_SHARED in pod["spec"]["containers"][0]["resources"]["requests"]:
            record = json.loads(pod["metadata"]["annotations"][names.KOORDINATOR_ALLOCATION])
            for card in record["gpu"]:
                cores[card["id"]] += int(parse_quantity(card["resources"][names.GPU_CORE]))
                memory[card["id"]] += int(parse_quantity(card["resources"][names.GPU_MEMORY]))
    return cores, memory


def _rate(pods: Sequence[Json], timed: int) -> float:
    """The API server stamps whole seconds, so the first and the last second are left out."""
    stamps = (pod["status"]["conditions"][0]["lastTransitionTime"] for pod in pods)
    seconds = sorted(datetime.fromisoformat(stamp).timestamp() for stamp in stamps)[:timed]
    between = sum(seconds[0] < second < seconds[-1] for second in seconds)
    return between / (seconds[-1] - seconds[0] - 1)


if __name__ == "__main__":
    typer.run(main)
