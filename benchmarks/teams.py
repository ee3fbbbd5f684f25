"""Waits, lost work and allocation of five real teams on one cluster, and of other mixes of them."""

import random
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from fractions import Fraction
from math import inf
from pathlib import Path
from typing import Annotated

import typer
from msgspec import structs

from benchmarks.measure import Targets
from gpuslice.domain.errors import UserError
from gpuslice.domain.quota_entries import parse_quota
from gpuslice.domain.team_quota import CARDS, TeamQuota
from gpuslice.domain.text import printable
from gpuslice.scheduling.patience import Patience
from gpuslice.sim.timed.scenario import Scenario
from gpuslice.sim.timed.summary import TimedSummary, Waits, simulate_timed
from gpuslice.sim.workload.csv_pods import read_timed_pods
from gpuslice.sim.workload.csv_trace import read_nodes
from gpuslice.sim.workload.jobs import Workload
from gpuslice.sim.workload.quota_file import read_quotas

DAY, DAYS = 86_400, 14
# Of 0.2.0 on the traced mix: the percent of the cluster that was allocated to work that was kept.
ALLOCATION_BEFORE = 81.44
AT_ONCE = Scenario(patience=Patience(spare_work_for=0))
ALONE = Scenario(patience=Patience(reserve_after=0, move_after=0))


def _in_departments(workload: Workload) -> Workload:
    """The first two teams are one department, and the others another."""
    parents = [parse_quota(name, [], {}, {}) for name in ("one", "two")]
    teams = [
        structs.replace(it, parent=parents[at > 1].name) for at, it in enumerate(workload.quotas)
    ]
    return replace(workload, quotas=[*parents, *teams])


def _with_equal_weights(workload: Workload) -> Workload:
    teams = [structs.replace(it, weight={CARDS: Fraction(100)}) for it in workload.quotas]
    return replace(workload, quotas=teams)


def _shifted(seed: int) -> Callable[[Workload], Workload]:
    """Each team's fortnight begins on another of its days, so that other peaks meet."""

    def shift(workload: Workload) -> Workload:
        rng = random.Random(seed)
        days = {team: rng.randrange(DAYS) for team in sorted({it.team for it in workload.pods})}
        pods = [
            structs.replace(it, created=(it.created + days[it.team] * DAY) % (DAYS * DAY))
            for it in workload.pods
        ]
        return replace(workload, pods=pods)

    return shift


def _nudged(seed: int) -> Callable[[Workload], Workload]:
    """Each job comes up to ten minutes later, which shows how much of a figure is chance."""

    def nudge(workload: Workload) -> Workload:
        rng = random.Random(seed)
        delays = {at: rng.randrange(600) for at in sorted({it.created for it in workload.pods})}
        pods = [
            structs.replace(it, created=it.created + delays[it.created]) for it in workload.pods
        ]
        return replace(workload, pods=pods)

    return nudge


MIXES: dict[str, Callable[[Workload], Workload]] = {
    "traced": lambda workload: workload,
    **{f"nudged-{seed}": _nudged(seed) for seed in (1, 2)},
    "departments": _in_departments,
    "equal-weights": _with_equal_weights,
    **{f"shifted-{seed}": _shifted(seed) for seed in (1, 2)},
}


def main(
    traces: Annotated[Path, typer.Argument(help="The directory of the traces' files.")],
    mix: Annotated[list[str] | None, typer.Option(help=f"Of {', '.join(MIXES)}.")] = None,
    compare: Annotated[bool, typer.Option(help="Also run the cases to compare with.")] = True,
    seed: int = 42,
    jobs: int = 1,
) -> None:
    if unknown := {*(mix or ())} - MIXES.keys():
        sys.exit(f"there is no mix {min(unknown)!r}")
    workload, targets = _workload(traces), Targets()
    with ProcessPoolExecutor(jobs) as pool:
        runs = {it: pool.submit(_run, MIXES[it](workload), Scenario(), seed) for it in mix or MIXES}
        if "traced" in runs and compare:
            runs["traced, no work spared"] = pool.submit(_run, workload, AT_ONCE, seed)
        lone = [
            pool.submit(_run, _alone(workload, it), ALONE, seed)
            for it in workload.quotas
            if compare
        ]
        teams = [it.name for it in workload.quotas]
        _print_row("Mix", "Gangs", *teams, "Lost work %", "Kept work %", "Reclaimed", "Rebalanced")
        _print_row(*["---"] * (len(teams) + 6))
        for name, run in runs.items():
            _print_summary(name, run.result())
        on_min = [run.result().waits_by_team[0] for run in lone]
    if on_min:
        _print_row("each alone", "", *(f"{_hours(it):.1f}" for it in on_min), *[""] * 4)
    if "traced" in runs:
        _judge(targets, runs["traced"].result(), on_min)
    targets.finish()


def _workload(directory: Path) -> Workload:
    try:
        nodes = read_nodes(directory / "teams_nodes.csv")
        pods = read_timed_pods(directory / "teams_pods.csv", nodes)
        quotas = read_quotas(directory / "teams_quotas.yaml", {it.team for it in pods})
    except UserError as error:
        sys.exit(printable(str(error)))
    return Workload(nodes, pods, sorted(quotas, key=lambda it: it.name))


def _alone(workload: Workload, quota: TeamQuota) -> Workload:
    nodes = workload.nodes[: quota.min[CARDS] // (100 * workload.nodes[0].gpus)]
    return Workload(nodes, [it for it in workload.pods if it.team in quota.namespaces])


def _run(workload: Workload, scenario: Scenario, seed: int) -> TimedSummary:
    return simulate_timed(workload, "tight", scenario, [seed])


def _hours(waits: Waits) -> float:
    return inf if waits.p95_seconds is None else waits.p95_seconds / 3_600


def _gangs(summary: TimedSummary) -> float:
    return max(_hours(it) for it in summary.waits_by_size if "gang" in it.group)


def _kept(summary: TimedSummary) -> float:
    """Work that is done twice is allocated twice, so allocation alone would reward evictions."""
    return summary.gpu_allocation_percent - summary.lost_work_percent


def _print_summary(name: str, summary: TimedSummary) -> None:
    waits = (f"{it:.1f}" for it in (_gangs(summary), *map(_hours, summary.waits_by_team)))
    counts = (f"{summary.evictions[it]:,}" for it in ("reclaimed", "rebalanced"))
    _print_row(name, *waits, f"{summary.lost_work_percent:.2f}", f"{_kept(summary):.2f}", *counts)


def _print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def _judge(targets: Targets, summary: TimedSummary, on_min: Sequence[Waits]) -> None:
    print()
    targets.at_most("hours that gangs wait at p95", _gangs(summary), 24)
    targets.at_most("lost work, in percent of the cluster", summary.lost_work_percent, 1)
    targets.at_least("allocation to work that is kept", _kept(summary), ALLOCATION_BEFORE)
    for together, alone in zip(summary.waits_by_team, on_min, strict=False):
        what = f"hours that {together.group} waits at p95"
        targets.at_most(what, _hours(together), round(_hours(alone), 2))


if __name__ == "__main__":
    typer.run(main)
