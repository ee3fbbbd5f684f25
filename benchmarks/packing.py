"""GPU allocation at 100% load on public traces, against the published policies."""

import random
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import fmean
from typing import Annotated, NamedTuple

import typer
from msgspec.structs import replace

from benchmarks.made_up import MADE_UP, made_up_trace
from benchmarks.measure import Targets, openb
from gpuslice.domain.errors import UserError
from gpuslice.domain.text import printable
from gpuslice.sim.fill.comparison import Summary, simulate_policy
from gpuslice.sim.plots import plot_allocation
from gpuslice.sim.workload.csv_trace import read_trace
from gpuslice.sim.workload.synthetic import synthetic_trace
from gpuslice.sim.workload.trace import Trace


class Goal(NamedTuple):
    # The means published by Weng et al., and ours to reach.
    best_fit: float
    fgd: float
    tight: float


GOALS = {
    "default": Goal(92.86, 95.23, 95.9),
    "gpushare100": Goal(84.62, 86.64, 87.4),
    "gpuspec33": Goal(80.40, 87.84, 95.0),
    "multigpu40": Goal(95.10, 96.91, 96.9),
    "cpu250": Goal(91.21, 93.20, 94.0),
}
OTHER_CASES = (
    "unequal-shares",
    "synthetic",
    "departures",
    "synthetic-departures",
    "itp-departures",
    "paimix-departures",
)
# Traces with nodes of their own. The fewer pods a cluster holds, the more turnovers it needs.
CLUSTER_TURNOVERS = {"itp": 10.0, "paimix": 2.0}
# On the made-up clusters, however many turnovers that is.
ARRIVALS = 6_000
TURNOVERS = 3.0
# With departures, in points behind the better of FGD and best-fit.
MAX_LAG = 0.1
POLICIES = ("best-fit", "fgd", "tight")


def main(
    traces: Annotated[Path, typer.Argument(help="The directory of the traces' CSV files.")],
    case: Annotated[
        list[str] | None,
        typer.Option(help="Run only these cases, or other openb pod lists, or LIST-departures."),
    ] = None,
    seed: int = 42,
    seeds: int = 10,
    jobs: int = 1,
    plots: Annotated[Path | None, typer.Option(help="A directory for each case's plot.")] = None,
) -> None:
    cases = {name: _trace(traces, name) for name in case or (*GOALS, *OTHER_CASES, *MADE_UP[:-1])}
    targets = Targets()
    with ProcessPoolExecutor(jobs) as pool:
        runs = {
            name: [
                pool.submit(
                    simulate_policy,
                    trace,
                    policy,
                    load=1.0,
                    seeds=range(seed, seed + seeds),
                    turnovers=_turnovers(name, trace),
                )
                for policy in POLICIES
            ]
            for name, trace in cases.items()
        }
        for name, by_policy in runs.items():
            summaries = [run.result() for run in by_policy]
            _judge(targets, name, *summaries)
            if plots:
                plot_allocation(summaries[::-1], plots / f"{name}.svg")
    targets.finish()


def _turnovers(case: str, trace: Trace) -> float:
    if case in MADE_UP:
        return ARRIVALS * fmean(pod.volume for pod in trace.pods) / (100 * trace.gpus)
    if not case.endswith("departures"):
        return 0.0
    return CLUSTER_TURNOVERS.get(case.removesuffix("-departures"), TURNOVERS)


def _trace(directory: Path, case: str) -> Trace:
    case = case.removesuffix("-departures")
    if case in MADE_UP:
        return made_up_trace(case)
    if case == "synthetic":
        return synthetic_trace()
    if case in CLUSTER_TURNOVERS:
        try:
            return read_trace(directory / f"{case}_nodes.csv", directory / f"{case}_pods.csv")
        except UserError as error:
            sys.exit(printable(str(error)))
    trace = openb(directory, "default" if case in OTHER_CASES else case)
    if case != "unequal-shares":
        return trace
    # Each share keeps its compute and takes the memory of another.
    rng, sizes = random.Random(0), [pod.memory for pod in trace.pods if 0 < pod.memory < 100]
    pods = [
        replace(pod, memory=rng.choice(sizes)) if 0 < pod.memory < 100 else pod
        for pod in trace.pods
    ]
    return Trace(trace.nodes, pods)


def _judge(targets: Targets, name: str, best_fit: Summary, fgd: Summary, tight: Summary) -> None:
    for each in (best_fit, fgd, tight):
        by_seed, eights = each.gpu_allocation_percent_by_seed, each.eight_gpu_pods_placed_percent
        print(
            f"{name}, {each.policy}: {each.gpu_allocation_percent:.2f}% allocated "
            f"({min(by_seed):.2f} to {max(by_seed):.2f})"
            + ("" if eights is None else f", {eights:.1f}% of 8-GPU pods placed")
        )
    if tight.turnovers:
        rival = max(best_fit, fgd, key=lambda each: each.gpu_allocation_percent)
        lead = tight.gpu_allocation_percent - rival.gpu_allocation_percent
        # These two have a lead to keep.
        least = 0.0 if name in ("departures", "synthetic-departures") else -MAX_LAG
        targets.at_least(f"{name}, lead over {rival.policy}", lead, least)
        return
    if name not in GOALS:
        rival, margin = (best_fit, 0.0) if name in OTHER_CASES else (fgd, 0.3)
        lead = tight.gpu_allocation_percent - rival.gpu_allocation_percent
        targets.at_least(f"{name}, lead over {rival.policy}", lead, margin)
        return
    goal = GOALS[name]
    targets.at_least(f"{name}, allocation", tight.gpu_allocation_percent, goal.tight)
    for each, published in ((best_fit, goal.best_fit), (fgd, goal.fgd)):
        distance = abs(each.gpu_allocation_percent - published)
        targets.at_most(f"{name}, {each.policy} from its published mean", distance, 0.3)
    ours, theirs = tight.eight_gpu_pods_placed_percent, fgd.eight_gpu_pods_placed_percent
    if ours is not None and theirs is not None:
        targets.at_least(f"{name}, 8-GPU pods placed less FGD's", ours - theirs, -1)


if __name__ == "__main__":
    typer.run(main)
