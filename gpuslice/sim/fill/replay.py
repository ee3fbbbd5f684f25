"""One run of the simulator, and what it measures.

Load is the GPU volume of the pods that have arrived, refused ones included, as a part of the
cluster. A refused pod is never retried.
"""

import random
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from statistics import fmean

from msgspec import Struct

from gpuslice.scheduling.placer import Placer
from gpuslice.sim.fill.arrivals import arrivals, shuffled_nodes
from gpuslice.sim.fill.kube_scheduler import SimulatedKubeScheduler
from gpuslice.sim.workload.trace import Trace, TracePod

# Called with the part of the run that is done, from 0 to 1.
Progress = Callable[[float], None]


class SizeResult(Struct, frozen=True):
    size: str
    arrived: int
    placed: int
    first_failure_load_percent: float | None


class Run(Struct, frozen=True):
    gpu_allocation_percent: float
    sizes: list[SizeResult]
    # Allocation by whole percent of load, until the first departure.
    curve: dict[int, float]


def size_of(pod: TracePod) -> tuple[float, str]:
    """The class of a pod's size, after a number to sort classes by."""
    share = max(pod.core, pod.memory)
    if not pod.gpus:
        return 0, "no GPU"
    if pod.gpus > 1:
        return 100 * pod.gpus, f"{pod.gpus} GPUs"
    for least, most in ((1, 25), (26, 50), (51, 99)):
        if share <= most:
            return most, f"{least}-{most}%"
    return 100, "1 GPU"


def replay(
    trace: Trace,
    placer: Placer,
    *,
    load: float,
    seed: int,
    turnovers: float = 0.0,
    progress: Progress = lambda done: None,
) -> Run:
    """Fill the cluster up to `load`, and then replace its pods `turnovers` times over."""
    cluster = _Cluster(trace, placer, seed)
    target = 100 * load
    points: defaultdict[int, list[float]] = defaultdict(list)
    # The published figures are means over the pods whose load rounds to the target.
    around_target: list[float] = []
    for pod in cluster.arrivals:
        if cluster.load + cluster.percent(pod) >= target + 0.5:
            break
        cluster.submit(pod, counted=not turnovers and cluster.load < target)
        points[round(cluster.load)].append(cluster.allocation)
        if cluster.load >= target - 0.5:
            around_target.append(cluster.allocation)
        progress(min(cluster.load / target, 1.0) / (1 + turnovers))
    allocation = fmean(around_target or [cluster.allocation])
    if turnovers:
        allocation = _steady_state(cluster, target, turnovers, progress)
    progress(1.0)
    return Run(allocation, cluster.sizes(), {at: fmean(each) for at, each in points.items()})


def _steady_state(
    cluster: "_Cluster", target: float, turnovers: float, progress: Progress
) -> float:
    """Random pods leave to make way for each arrival. Only the second half is measured."""
    steps = max(2, round(turnovers * len(cluster.present)))
    measured = []
    for step in range(steps):
        pod = next(cluster.arrivals)
        while cluster.present and cluster.load + cluster.percent(pod) > target:
            cluster.depart()
        settled = step >= steps // 2
        cluster.submit(pod, counted=settled)
        if settled:
            measured.append(cluster.allocation)
        progress((1 + turnovers * step / steps) / (1 + turnovers))
    return fmean(measured)


class _Cluster:
    def __init__(self, trace: Trace, placer: Placer, seed: int) -> None:
        self.arrivals: Iterator[TracePod] = arrivals(trace, seed)
        # Refused pods too, which weigh on the load for as long as they would have run.
        self.present: list[tuple[str, TracePod]] = []
        self._scheduler = SimulatedKubeScheduler(shuffled_nodes(trace, seed), placer)
        self._rng = random.Random(f"departures {seed}")
        self._gpus = trace.gpus
        self._submitted = 0
        self._present_volume = self._placed_volume = 0.0
        self._arrived: Counter[tuple[float, str]] = Counter()
        self._placed: Counter[tuple[float, str]] = Counter()
        self._first_failure: dict[tuple[float, str], float] = {}

    @property
    def load(self) -> float:
        return self._present_volume / self._gpus

    @property
    def allocation(self) -> float:
        return self._placed_volume / self._gpus

    def percent(self, pod: TracePod) -> float:
        return pod.volume / self._gpus

    def submit(self, pod: TracePod, *, counted: bool) -> None:
        uid, size = str(self._submitted), size_of(pod)
        self._submitted += 1
        self.present.append((uid, pod))
        self._present_volume += pod.volume
        placed = self._scheduler.schedule(uid, pod) is not None
        if placed:
            self._placed_volume += self._scheduler.volume(uid)
        else:
            self._first_failure.setdefault(size, self.load)
        if counted:
            self._arrived[size] += 1
            self._placed[size] += placed

    def depart(self) -> None:
        index = self._rng.randrange(len(self.present))
        self.present[index], self.present[-1] = self.present[-1], self.present[index]
        uid, pod = self.present.pop()
        self._present_volume -= pod.volume
        self._placed_volume -= self._scheduler.volume(uid)
        self._scheduler.finish(uid)

    def sizes(self) -> list[SizeResult]:
        return [
            SizeResult(size[1], arrived, self._placed[size], self._first_failure.get(size))
            for size, arrived in sorted(self._arrived.items())
        ]
