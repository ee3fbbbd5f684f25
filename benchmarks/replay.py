"""Replay a trace through a real kube-apiserver and kube-scheduler.

One cluster has gpuslice, set up as by the chart. Another has kube-scheduler alone, with its default
scores and sample of nodes. They take turns, so that they share any drift in the machine's speed.
All pods exist from the start, so that neither waits for work.
"""

import json
import os
import re
import signal
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Annotated

import typer
import yaml

from benchmarks.manifests import add_nodes, all_reconciled, in_parallel, local_cluster, pod_manifest
from benchmarks.measure import Targets, cpu_seconds, openb, peak_megabytes
from gpuslice.domain import names
from gpuslice.domain.quantity import parse_quantity
from gpuslice.kube.api import Json
from gpuslice.scheduling.placer import Placer
from gpuslice.sim.cluster import Child
from gpuslice.sim.fill.arrivals import arrivals, shuffled_nodes
from gpuslice.sim.fill.kube_scheduler import SimulatedKubeScheduler
from gpuslice.sim.installation import Installation
from gpuslice.sim.workload.trace import CARD_BYTES, Trace, TraceNode, TracePod
from gpuslice_extender.scheduler_config import scheduler_config
from tests.support.cluster import PODS

TURN_SECONDS, SHORTEST_TURN_SECONDS = 3, 0.5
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
    speed: Annotated[bool, typer.Option(help="Without it, only gpuslice runs.")] = True,
) -> None:
    trace = openb(traces, pod_list)
    nodes, pods = shuffled_nodes(trace, seed), list(_up_to_full_load(trace, seed))
    simulator = SimulatedKubeScheduler(nodes, Placer())
    simulated = sum(pod.volume for at, pod in enumerate(pods) if simulator.schedule(str(at), pod))

    targets = Targets()
    with _cluster(nodes, pods) as stack, _cluster(nodes, pods) if speed else nullcontext() as stock:
        extender = stack.start_extender("--dedicated-scheduler")
        config = scheduler_config(f"http://127.0.0.1:{stack.extender_port}", dedicated=True)
        ours = _Contestant("gpuslice", stack, config, {"the extender": extender})
        if stock:
            theirs = _Contestant("kube-scheduler alone", stock, _alone(config), {})
            _race(ours, theirs, timed_part * len(pods), targets)
        bound = ours.finish(len(pods))
        failed_binds = extender.output().count("bind failed")

    cores, memory = _granted(bound)
    real, simulated = cores.total() / trace.gpus, simulated / trace.gpus
    print(f"allocation: {real:.2f}% in the cluster, {simulated:.2f}% in the simulator")
    targets.at_most("points below the simulator", simulated - real, 0.05)
    targets.at_most("percent of binds failed", 100 * failed_binds / (failed_binds + len(bound)), 1)
    oversold = sum(cores[card] > 100 or memory[card] > CARD_BYTES for card in cores)
    targets.at_most("cards oversold", oversold, 0)
    targets.finish()


def _race(ours: "_Contestant", theirs: "_Contestant", pods: float, targets: Targets) -> None:
    while (behind := min(ours, theirs, key=lambda each: each.bound)).bound < pods:
        behind.take_turn(pods)
    print(ours, theirs, sep="\n", flush=True)
    targets.at_least("speed against kube-scheduler alone", ours.rate / theirs.rate, 1)


def _up_to_full_load(trace: Trace, seed: int) -> Iterator[TracePod]:
    volume = 0.0
    for pod in arrivals(trace, seed):
        if (volume := volume + pod.volume) > 100 * trace.gpus:
            return
        yield pod


def _alone(ours: Json) -> Json:
    """It keeps only our limit on requests, since the default of 50 a second would decide."""
    kept = {it: ours[it] for it in ("apiVersion", "kind", "clientConnection", "leaderElection")}
    return kept | {"profiles": [{"schedulerName": names.SCHEDULER_NAME}]}


def _name(index: int) -> str:
    # kube-scheduler queues the pods that it finds in the order of their names.
    return f"pod-{index:06}"


@contextmanager
def _cluster(nodes: Sequence[TraceNode], pods: Sequence[TracePod]) -> Iterator[Installation]:
    with local_cluster() as stack:
        add_nodes(stack.plane.admin, nodes)
        reconciler = stack.start("reconciler")
        manifests = (pod_manifest(_name(at), pod) for at, pod in enumerate(pods))
        in_parallel(lambda manifest: stack.plane.admin.create(PODS, manifest), manifests)
        reconciler.wait_until(lambda: all_reconciled(stack.plane.admin), TIMEOUT_SECONDS)
        yield stack


class _Contestant:
    """A kube-scheduler and its helpers, which are frozen between their turns."""

    def __init__(
        self, label: str, stack: Installation, config: Json, helpers: Mapping[str, Child]
    ) -> None:
        self._label, self._admin = label, stack.plane.admin
        self._scheduler = stack.plane.start_scheduler(yaml.safe_dump(config))
        self._processes = {"kube-scheduler": self._scheduler, **helpers}
        self._scheduler.wait_until(lambda: self._binds() > 0, TIMEOUT_SECONDS)
        self._freeze()
        self._seconds, self._untimed, self._cpu_before = 0.0, self.bound, self._cpu_seconds()

    @property
    def rate(self) -> float:
        return (self.bound - self._untimed) / self._seconds

    def take_turn(self, goal: float) -> None:
        """A whole turn near the goal would run on into the pods that are not to be timed."""
        left = (goal - self.bound) / self.rate if self._seconds else TURN_SECONDS
        before, started = self.bound, time.monotonic()
        self._signal(signal.SIGCONT)
        time.sleep(min(max(left, SHORTEST_TURN_SECONDS), TURN_SECONDS))
        self._seconds += time.monotonic() - started
        self._freeze()
        if self.bound == before:
            raise RuntimeError(
                f"{self._label} binds no more pods after {before}; "
                "if its cluster is full, lower --timed-part"
            )

    def finish(self, count: int) -> list[Json]:
        """Run on until each of the `count` pods is decided, and return the bound ones."""
        self._signal(signal.SIGCONT)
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
        costs = ", ".join(
            f"{1e3 * (now - self._cpu_before[name]) / (self.bound - self._untimed):.1f} ms a pod "
            f"and {peak_megabytes(self._processes[name].pid):.0f} MB in {name}"
            for name, now in self._cpu_seconds().items()
        )
        return f"{self._label}: {self.rate:.1f} pods bound a second; {costs}"

    def _signal(self, number: int) -> None:
        for child in self._processes.values():
            os.kill(child.pid, number)

    def _freeze(self) -> None:
        self._signal(signal.SIGSTOP)
        self.bound = self._binds()

    def _binds(self) -> int:
        return sum(map(int, _BINDS.findall(self._admin.get("/metrics")["message"])))

    def _cpu_seconds(self) -> dict[str, float]:
        return {name: cpu_seconds(child.pid) for name, child in self._processes.items()}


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
