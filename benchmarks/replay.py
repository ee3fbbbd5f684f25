"""Replay a trace through a real kube-apiserver and kube-scheduler.

One cluster has our extender. Another has one that does nothing, scores every node and leaves
binding to kube-scheduler. They take turns, so that they share any drift in the machine's speed.
All pods exist from the start, so that neither waits for work.
"""

import json
import os
import re
import signal
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer
import yaml

from benchmarks.manifests import add_nodes, all_reconciled, in_parallel, pod_manifest
from benchmarks.measure import Targets, cpu_seconds, openb, peak_megabytes
from benchmarks.null_extender import start_null_extender
from gpuslice.domain import names
from gpuslice.domain.quantity import parse_quantity
from gpuslice.kube.api import Json
from gpuslice.scheduling.placer import Placer
from gpuslice.sim.cluster import Child, ControlPlane
from gpuslice.sim.fill.arrivals import arrivals, shuffled_nodes
from gpuslice.sim.fill.kube_scheduler import SimulatedKubeScheduler
from gpuslice.sim.installation import Installation
from gpuslice.sim.workload.trace import CARD_BYTES, Trace, TraceNode, TracePod
from gpuslice_extender.scheduler_config import scheduler_config
from tests.support.cluster import PODS, install_device_crd

TURN_SECONDS = 3
TIMEOUT_SECONDS = 1_800
_BINDS = re.compile(
    r'^apiserver_request_total\{code="201".*subresource="binding".*\} (\d+)$', re.MULTILINE
)


def main(
    traces: Annotated[Path, typer.Argument(help="The directory of the openb CSV files.")],
    pod_list: str = "default",
    seed: int = 42,
    # The rest wait for room more than for a decision.
    timed_part: Annotated[float, typer.Option(help="The part of the pods that is timed.")] = 0.9,
) -> None:
    trace = openb(traces, pod_list)
    nodes, pods = shuffled_nodes(trace, seed), list(_up_to_full_load(trace, seed))
    simulator = SimulatedKubeScheduler(nodes, Placer())
    simulated = sum(pod.volume for at, pod in enumerate(pods) if simulator.schedule(str(at), pod))

    with (
        _cluster(nodes, pods) as stack,
        _cluster(nodes, pods) as null_stack,
        start_null_extender(null_stack.extender_port, null_stack.plane.directory) as null_extender,
    ):
        extender = stack.start_extender()
        ours = _Contestant("gpuslice", stack, extender, every_node=False)
        theirs = _Contestant(
            "do-nothing", null_stack, null_extender, ("bindVerb", "preemptVerb"), every_node=True
        )
        timed = timed_part * len(pods)
        while (behind := min(ours, theirs, key=lambda each: each.bound)).bound < timed:
            behind.take_turn()
        print(ours, theirs, sep="\n", flush=True)
        bound = ours.finish(len(pods))
        failed_binds = extender.output().count("bind failed")

    cores, memory = _granted(bound)
    real, simulated = cores.total() / trace.gpus, simulated / trace.gpus
    print(f"allocation: {real:.2f}% in the cluster, {simulated:.2f}% in the simulator")
    targets = Targets()
    targets.at_most("points below the simulator", simulated - real, 0.1)
    targets.at_most("percent of binds failed", 100 * failed_binds / (failed_binds + len(bound)), 1)
    oversold = sum(cores[card] > 100 or memory[card] > CARD_BYTES for card in cores)
    targets.at_most("cards oversold", oversold, 0)
    targets.at_least("speed against the do-nothing extender", ours.rate / theirs.rate, 1.5)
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


class _Contestant:
    """A kube-scheduler that is frozen between its turns."""

    def __init__(
        self,
        label: str,
        stack: Installation,
        extender: Child,
        without: Sequence[str] = (),
        *,
        every_node: bool,
    ) -> None:
        config = scheduler_config(f"http://127.0.0.1:{stack.extender_port}", dedicated=every_node)
        if every_node:
            config["percentageOfNodesToScore"] = 100
            config["extenders"][0]["filterVerb"] = "filter"
        for verb in without:
            del config["extenders"][0][verb]
        self._label, self._admin, self._extender = label, stack.plane.admin, extender
        self._scheduler = stack.plane.start_scheduler(yaml.safe_dump(config))
        self._scheduler.wait_until(lambda: self._binds() > 0, TIMEOUT_SECONDS)
        self._freeze()
        self._seconds, self._untimed, self._cpu_before = 0.0, self.bound, self._cpu_seconds()

    @property
    def rate(self) -> float:
        return (self.bound - self._untimed) / self._seconds

    def take_turn(self) -> None:
        before, started = self.bound, time.monotonic()
        os.kill(self._scheduler.pid, signal.SIGCONT)
        time.sleep(TURN_SECONDS)
        self._seconds += time.monotonic() - started
        self._freeze()
        if self.bound == before:
            raise RuntimeError(
                f"{self._label} binds no more pods after {before}; "
                "if its cluster is full, lower --timed-part"
            )

    def finish(self, count: int) -> list[Json]:
        """Run on until each of the `count` pods is decided, and return the bound ones."""
        os.kill(self._scheduler.pid, signal.SIGCONT)
        last = f"{PODS}/{_name(count - 1)}"
        self._scheduler.wait_until(
            lambda: bool(self._admin.get(last)["status"].get("conditions")), TIMEOUT_SECONDS
        )
        waiting, unbound = None, f"{PODS}?fieldSelector=spec.nodeName="
        # Longer than kube-scheduler's longest back-off.
        while waiting != (waiting := len(self._admin.list(unbound))):
            time.sleep(11)
        return [pod for pod in self._admin.list(PODS) if pod["spec"].get("nodeName")]

    def __str__(self) -> str:
        extender, scheduler = (
            1e3 * (now - before) / (self.bound - self._untimed)
            for now, before in zip(self._cpu_seconds(), self._cpu_before, strict=True)
        )
        return (
            f"{self._label}: {self.rate:.1f} pods bound a second; CPU a pod {extender:.1f} ms in "
            f"the extender and {scheduler:.1f} ms in kube-scheduler; "
            f"the extender peaked at {peak_megabytes(self._extender.pid):.0f} MB"
        )

    def _freeze(self) -> None:
        os.kill(self._scheduler.pid, signal.SIGSTOP)
        self.bound = self._binds()

    def _binds(self) -> int:
        return sum(map(int, _BINDS.findall(self._admin.get("/metrics")["message"])))

    def _cpu_seconds(self) -> tuple[float, float]:
        return cpu_seconds(self._extender.pid), cpu_seconds(self._scheduler.pid)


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


if __name__ == "__main__":
    typer.run(main)
