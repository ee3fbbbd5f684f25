"""Allocation, waits and moves with demand held at 100%, with and without help for large pods."""

import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from math import inf
from pathlib import Path
from typing import Annotated, NamedTuple

import typer

from benchmarks.measure import Targets
from gpuslice.domain.errors import UserError
from gpuslice.domain.text import printable
from gpuslice.scheduling.patience import Patience
from gpuslice.sim.fill.comparison import POLICIES
from gpuslice.sim.timed.record import Record
from gpuslice.sim.timed.replay import replay
from gpuslice.sim.timed.scenario import Scenario
from gpuslice.sim.timed.summary import TimedSummary, Waits, summary_of, waits_by
from gpuslice.sim.workload.csv_pods import read_timed_pods
from gpuslice.sim.workload.csv_trace import read_nodes
from gpuslice.sim.workload.jobs import TimedPod, Workload

TRACES = {
    "itp": ("itp_nodes.csv", "itp_pods.csv"),
    "paimix": ("paimix_nodes.csv", "paimix_pods.csv"),
    "openb": ("openb_node_list_gpu_node.csv", "openb_pod_list_default.csv"),
}
# Whatever is not named here has the extender's default.
ROWS = {
    "no-help": Scenario(hold=1.0, patience=Patience(reserve_after=0, move_after=0)),
    "reservation": Scenario(hold=1.0),
    "moves": Scenario(hold=1.0, movable=True, move_cost=60),
    "moves-start-over": Scenario(hold=1.0, movable=True, move_cost=None),
    # A large pod then arrives before its GPUs exist, and no move can help it until they do.
    "moves-overshoot": Scenario(hold=1.0, overshoot=True, movable=True, move_cost=60),
}
SMALL, MIDDLE, EIGHT = "up to 1 GPU", "2-7 GPUs", "8 GPUs"
COLUMNS = (
    *("", "Hours a run", "Allocated %", "By seed", "Lost work %"),
    *(f"{size}: p50 / p95 min" for size in (SMALL, MIDDLE, EIGHT)),
    *("8-GPU pods", "Never ran (8-GPU)", "Moves", "For each 8-GPU pod", "Reservations"),
)


class Result(NamedTuple):
    summary: TimedSummary
    waits: dict[str, Waits]

    @property
    def moves_for_each_eight(self) -> float:
        """Every move counts, also those that were made for a smaller pod."""
        return self.summary.moves / self.waits[EIGHT].pods


def main(
    traces: Annotated[Path, typer.Argument(help="The directory of the traces' CSV files.")],
    trace: Annotated[list[str] | None, typer.Option(help=f"Of {', '.join(TRACES)}.")] = None,
    row: Annotated[list[str] | None, typer.Option(help=f"Of {', '.join(ROWS)}.")] = None,
    seed: int = 42,
    seeds: int = 3,
    passes: Annotated[int, typer.Option(help="Of each trace, after its warm-up.")] = 1,
    jobs: int = 1,
) -> None:
    if unknown := {*(trace or ())} - TRACES.keys() | {*(row or ())} - ROWS.keys():
        sys.exit(f"there is no trace or row {min(unknown)!r}")
    targets, all_seeds = Targets(), range(seed, seed + seeds)
    with ProcessPoolExecutor(jobs) as pool:
        for name in trace or TRACES:
            workload, results = _workload(traces, name), {}
            runs = {
                title: [
                    pool.submit(_run, workload, replace(ROWS[title], passes=passes), each)
                    for each in all_seeds
                ]
                for title in row or ROWS
                if row or name == "itp" or not ROWS[title].overshoot
            }
            print(f"\n{name}: {len(workload.nodes):,} nodes, {workload.trace.gpus:,} GPUs\n")
            _print_row(*COLUMNS)
            _print_row(*["---"] * len(COLUMNS))
            for title, by_seed in runs.items():
                records = [run.result() for run in by_seed]
                stories = [story for record in records for story in record.stories]
                results[title] = Result(
                    summary_of(records, workload, "tight", ROWS[title], all_seeds),
                    {each.group: each for each in waits_by(stories, _size)},
                )
                _print_result(title, results[title])
            if name == "itp" and "moves" in results:
                _judge(targets, results["moves"])
    targets.finish()


def _workload(directory: Path, name: str) -> Workload:
    try:
        nodes = read_nodes(directory / TRACES[name][0])
        return Workload(nodes, read_timed_pods(directory / TRACES[name][1], nodes))
    except UserError as error:
        sys.exit(printable(str(error)))


def _run(workload: Workload, scenario: Scenario, seed: int) -> Record:
    return replay(workload, POLICIES["tight"](workload.trace), scenario, seed)


def _size(pod: TimedPod, in_a_gang: bool) -> tuple[float, str]:
    gpus = pod.request.gpus
    return 0, SMALL if gpus <= 1 else MIDDLE if gpus < 8 else EIGHT


def _minutes(seconds: float | None) -> float:
    return inf if seconds is None else seconds / 60


def _print_result(title: str, result: Result) -> None:
    summary, waits = result
    by_seed = summary.gpu_allocation_percent_by_seed
    _print_row(
        title,
        f"{summary.measured_hours / len(by_seed):,.1f}",
        f"{summary.gpu_allocation_percent:.2f}",
        f"{min(by_seed):.2f} to {max(by_seed):.2f}",
        f"{summary.lost_work_percent:.2f}",
        *(
            f"{_minutes(it.p50_seconds):.1f} / {_minutes(it.p95_seconds):.1f}".replace(
                "inf", "never"
            )
            for it in map(waits.__getitem__, (SMALL, MIDDLE, EIGHT))
        ),
        f"{waits[EIGHT].pods:,}",
        f"{summary.never_ran:,} ({waits[EIGHT].never_ran:,})",
        f"{summary.moves:,}",
        f"{result.moves_for_each_eight:.2f}",
        f"{summary.reservations:,}",
    )


def _print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def _judge(targets: Targets, result: Result) -> None:
    print()
    targets.at_least("itp, allocation", result.summary.gpu_allocation_percent, 99)
    for size, minutes in ((EIGHT, 10), (SMALL, 1)):
        wait = _minutes(result.waits[size].p95_seconds)
        targets.at_most(f"itp, minutes that pods of {size} wait at p95", wait, minutes)
    targets.at_most("itp, moves for each 8-GPU pod", result.moves_for_each_eight, 2)


if __name__ == "__main__":
    typer.run(main)
