"""Run policies over several seeds, and sum up each."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from statistics import fmean

from msgspec import Struct

from gpuslice.domain.demand import Policy
from gpuslice.domain.errors import UserError
from gpuslice.scheduling.placer import Placer
from gpuslice.sim.fill.baselines import BestFit, Fgd
from gpuslice.sim.fill.replay import Progress, Run, SizeResult, replay, size_of
from gpuslice.sim.workload.trace import Trace

MAX_ARRIVALS = 2_000_000

POLICIES: dict[str, Callable[[Trace], Placer]] = {
    "tight": lambda trace: Placer(),
    "binpack": lambda trace: Placer(Policy.BINPACK, Policy.BINPACK),
    "spread": lambda trace: Placer(Policy.SPREAD, Policy.SPREAD),
    "best-fit": lambda trace: BestFit(),
    "fgd": lambda trace: Fgd(trace.pods),
}


class Summary(Struct, frozen=True, kw_only=True):
    policy: str
    load: float
    turnovers: float
    seeds: list[int]
    nodes: int
    gpus: int
    # The mean over the seeds.
    gpu_allocation_percent: float
    gpu_allocation_percent_by_seed: list[float]
    # None if no such pod arrived.
    eight_gpu_pods_placed_percent: float | None
    # Counts are totals over the seeds, and the first failure is the mean of those that had one.
    sizes: list[SizeResult]
    allocation_percent_by_load: dict[int, float]


def each_seed(
    trace: Trace, policy: str, seeds: Sequence[int], progress: Progress
) -> Iterator[tuple[Placer, int, Progress]]:
    """What each run needs, in either mode. `progress` is told how many runs are done."""

    def report(before: int, done: float) -> None:
        progress(before + done)

    for before, seed in enumerate(seeds):
        yield POLICIES[policy](trace), seed, partial(report, before)


def simulate_policy(
    trace: Trace,
    policy: str,
    *,
    load: float,
    seeds: Sequence[int],
    turnovers: float = 0.0,
    progress: Progress = lambda done: None,
) -> Summary:
    expected = 100 * trace.gpus * load * (1 + turnovers) / fmean(pod.volume for pod in trace.pods)
    if expected > MAX_ARRIVALS:
        raise UserError(
            f"this would take about {expected:.0f} pods a run, and the limit is {MAX_ARRIVALS}; "
            "use a lower load, fewer nodes or larger pods"
        )
    play = partial(replay, trace, load=load, turnovers=turnovers)
    runs = [
        play(placer, seed=seed, progress=report)
        for placer, seed, report in each_seed(trace, policy, seeds, progress)
    ]
    sizes = _merged_sizes(trace, runs)
    eights = next((each for each in sizes if each.size == "8 GPUs" and each.arrived), None)
    return Summary(
        policy=policy,
        load=load,
        turnovers=turnovers,
        seeds=list(seeds),
        nodes=len(trace.nodes),
        gpus=trace.gpus,
        gpu_allocation_percent=mean([run.gpu_allocation_percent for run in runs]),
        gpu_allocation_percent_by_seed=[round(run.gpu_allocation_percent, 3) for run in runs],
        eight_gpu_pods_placed_percent=round(100 * eights.placed / eights.arrived, 3)
        if eights
        else None,
        sizes=sizes,
        allocation_percent_by_load={
            at: mean([run.curve[at] for run in runs if at in run.curve])
            for at in sorted({at for run in runs for at in run.curve})
        },
    )


def _merged_sizes(trace: Trace, runs: Sequence[Run]) -> list[SizeResult]:
    merged = []
    for _, size in sorted(set(map(size_of, trace.pods))):
        results = [each for run in runs for each in run.sizes if each.size == size]
        failures = [at for each in results if (at := each.first_failure_load_percent) is not None]
        arrived, placed = (
            sum(each.arrived for each in results),
            sum(each.placed for each in results),
        )
        merged.append(SizeResult(size, arrived, placed, mean(failures) if failures else None))
    return merged


def mean(values: Iterable[float]) -> float:
    return round(fmean(values), 3)
