"""Run a policy over several seeds, and sum up the runs."""

from collections import Counter
from collections.abc import Callable, Sequence
from math import ceil, inf

from msgspec import Struct

from gpuslice.domain.reasons import Reason
from gpuslice.sim.fill.comparison import each_seed, mean
from gpuslice.sim.fill.replay import Progress, size_of
from gpuslice.sim.timed.record import Record, Story
from gpuslice.sim.timed.replay import replay
from gpuslice.sim.timed.scenario import Scenario
from gpuslice.sim.timed.timeline import Stretch, stretches
from gpuslice.sim.workload.jobs import TimedPod, Workload

_STRETCHES = 100


class Waits(Struct, frozen=True, kw_only=True):
    group: str
    pods: int
    never_ran: int
    # A pod that never ran counts as the longest wait, and None is a percentile that falls on one.
    p50_seconds: float | None
    p95_seconds: float | None
    longest_seconds: float | None
    # The pods that were moved to make room for these.
    moves: float


class TimedSummary(Struct, frozen=True, kw_only=True):
    """Percentages are means over the seeds. Counts, hours and waits are of all seeds together."""

    policy: str
    seeds: list[int]
    nodes: int
    gpus: int
    scale: float | None
    hold: float | None
    measured_hours: float
    # Means over the measured time, as parts of the cluster.
    gpu_demand_percent: float
    gpu_allocation_percent: float
    gpu_allocation_percent_by_seed: list[float]
    lost_work_percent: float
    lost_gpu_hours: float
    pods: int
    never_ran: int
    # Of those, the ones that would not fit the empty cluster or their team's max.
    never_fit: int
    moves: int
    reservations: int
    # Besides the moves.
    evictions: dict[str, int]
    waits_by_size: list[Waits]
    waits_by_priority: list[Waits]
    waits_by_team: list[Waits]
    # Of the first seed.
    timeline: list[Stretch]


def simulate_timed(
    workload: Workload,
    policy: str,
    scenario: Scenario,
    seeds: Sequence[int],
    progress: Progress = lambda done: None,
) -> TimedSummary:
    starts = each_seed(workload.trace, policy, seeds, progress)
    runs = [replay(workload, placer, scenario, seed, report) for placer, seed, report in starts]
    return summary_of(runs, workload, policy, scenario, seeds)


def summary_of(
    runs: Sequence[Record],
    workload: Workload,
    policy: str,
    scenario: Scenario,
    seeds: Sequence[int],
) -> TimedSummary:
    gpus = workload.trace.gpus
    wholes = [stretches(run, gpus, 1)[0] for run in runs]
    stories = [story for run in runs for story in run.stories]
    evictions = sum((run.evictions for run in runs), Counter[Reason]())
    return TimedSummary(
        policy=policy,
        seeds=list(seeds),
        nodes=len(workload.nodes),
        gpus=gpus,
        scale=scenario.scale if scenario.hold is None else None,
        hold=scenario.hold,
        measured_hours=round(sum(it.until_hours for it in wholes), 3),
        gpu_demand_percent=mean(it.gpu_demand_percent for it in wholes),
        gpu_allocation_percent=mean(it.gpu_allocation_percent for it in wholes),
        gpu_allocation_percent_by_seed=[it.gpu_allocation_percent for it in wholes],
        lost_work_percent=mean(it.lost_work_percent for it in wholes),
        lost_gpu_hours=round(sum(run.lost_work for run in runs) / 100 / 3_600, 3),
        pods=sum(len(it.job.pods) for it in stories),
        never_ran=sum(len(it.job.pods) for it in stories if not it.ran),
        never_fit=sum(len(it.job.pods) for it in stories if not it.fits),
        moves=evictions[Reason.MOVED],
        reservations=sum(run.reservations for run in runs),
        evictions={
            it.name.lower(): evictions[it]
            for it in (Reason.PREEMPTED, Reason.RECLAIMED, Reason.REBALANCED, Reason.RELEASED)
        },
        waits_by_size=waits_by(stories, _size),
        waits_by_priority=waits_by(stories, lambda pod, _: (-pod.priority, str(pod.priority))),
        waits_by_team=waits_by(stories, lambda pod, _: (0, pod.team)),
        timeline=stretches(runs[0], gpus, _STRETCHES),
    )


def waits_by(
    stories: Sequence[Story], group_of: Callable[[TimedPod, bool], tuple[float, str]]
) -> list[Waits]:
    """`group_of` is told whether a pod is in a gang. It gives a number to sort by, and a name."""
    groups: dict[tuple[float, str], list[Story]] = {}
    for story in stories:
        for pod in story.job.pods:
            groups.setdefault(group_of(pod, len(story.job.pods) > 1), []).append(story)
    return [_waits(key[1], groups[key]) for key in sorted(groups)]


def _size(pod: TimedPod, in_a_gang: bool) -> tuple[float, str]:
    order, size = size_of(pod.request)
    return order, f"{size}, in a gang" if in_a_gang else size


def _waits(group: str, stories: Sequence[Story]) -> Waits:
    """A gang's story is there once for each member."""
    waits = sorted(story.waited if story.ran else inf for story in stories)

    def percentile(percent: int) -> float | None:
        wait = waits[ceil(len(waits) * percent / 100) - 1]
        return None if wait == inf else round(wait, 1)

    return Waits(
        group=group,
        pods=len(waits),
        never_ran=waits.count(inf),
        p50_seconds=percentile(50),
        p95_seconds=percentile(95),
        longest_seconds=percentile(100),
        moves=round(sum(story.moves / len(story.job.pods) for story in stories), 1),
    )
