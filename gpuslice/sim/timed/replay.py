"""One run, from the first arrival until the measured jobs have all started or never will."""

from collections.abc import Callable, Hashable, Sequence, Set
from math import ceil, inf
from statistics import fmean

from gpuslice.domain.errors import UserError
from gpuslice.scheduling.placer import Placer
from gpuslice.sim.fill.arrivals import shuffled_nodes
from gpuslice.sim.fill.comparison import MAX_ARRIVALS
from gpuslice.sim.fill.replay import Progress
from gpuslice.sim.timed.arrivals import Arrivals, Held, Phase, Replayed
from gpuslice.sim.timed.clock import Clock
from gpuslice.sim.timed.record import Record, Story
from gpuslice.sim.timed.scenario import Scenario
from gpuslice.sim.timed.world import World
from gpuslice.sim.workload.jobs import Job, Workload, jobs_of


def replay(
    workload: Workload,
    placer: Placer,
    scenario: Scenario,
    seed: int = 0,
    progress: Progress = lambda done: None,
    clock_for: Callable[[World], Clock] = Clock,
) -> Record:
    jobs, trace = jobs_of(workload.pods), workload.trace
    hopeless = _hopeless(workload, jobs)
    arrivals = _arrivals(jobs, hopeless, trace.gpus, scenario, seed)
    world = World(shuffled_nodes(trace, seed), workload.quotas, placer, scenario)
    record, controllers, clock, now = world.record, world.controllers, clock_for(world), 0.0
    while True:
        controllers.finish_due(now)
        while job := arrivals.take(now, controllers.demand):
            story = _note_arrival(record, job, arrivals.phase, now)
            story.fits = not (hopeless and job.shape in hopeless)
            if story.fits:
                controllers.create(story, now)
        world.settle(now)
        record.levels.append((now, controllers.demand, controllers.allocated))
        progress(arrivals.done)
        if arrivals.done == 1 and not any(story.measured for story in controllers.waiting):
            break
        tick, event = clock.next_tick(now), min(arrivals.next_at, controllers.next_end)
        if arrivals.out_of_time:
            break
        if event == inf and (tick == inf or clock.has_stalled(now)):
            now = clock.changed_at
            break
        now = min(tick, event)
    if record.start is None:
        raise UserError(
            "the pods that wait for ever came to the level of --hold, so no more arrived"
        )
    record.end = max(now, record.start) if record.end is None else record.end
    for story, since in controllers.waiting.items():
        story.waited += now - since
    return record


def _note_arrival(record: Record, job: Job, phase: Phase, now: float) -> Story:
    story = Story(job, measured=phase is Phase.MEASURED)
    if story.measured:
        record.stories.append(story)
        record.start = now if record.start is None else record.start
    elif phase is Phase.RUNNING_ON and record.end is None:
        record.end = now
    return story


def _arrivals(
    jobs: Sequence[Job], hopeless: Set[Hashable], gpus: int, scenario: Scenario, seed: int
) -> Arrivals:
    if scenario.hold is None:
        return Replayed(jobs, scenario.scale)
    level = 100 * gpus * scenario.hold
    if not (volume := sum(job.volume for job in jobs if job.shape not in hopeless)):
        raise UserError("no GPU pod fits even the empty cluster, so demand cannot be held")
    filling = ceil(level * len(jobs) / volume)

    def admits(job: Job, demand: float) -> bool:
        if scenario.overshoot:
            return demand < level
        # One that is larger than the level comes alone.
        return demand + job.volume <= level or not demand or job.shape in hopeless

    arrivals = Held(jobs, admits, filling, scenario.passes, seed)
    if (pods := arrivals.most * fmean(len(job.pods) for job in jobs)) > MAX_ARRIVALS:
        raise UserError(
            f"this would take about {pods:.0f} pods a run, and the limit is {MAX_ARRIVALS}; "
            "use a lower level, fewer passes, fewer nodes or larger pods"
        )
    return arrivals


def _hopeless(workload: Workload, jobs: Sequence[Job]) -> set[Hashable]:
    """The shapes that the scheduler refuses on the empty cluster. They would clog a held level."""
    nodes = shuffled_nodes(workload.trace, 0)
    world, hopeless = World(nodes, workload.quotas, Placer(), Scenario()), set()
    for shape, job in {job.shape: job for job in jobs}.items():
        world.controllers.create(story := Story(job, measured=False), 0)
        world.settle(0)
        world.controllers.delete_all(0)
        if not story.ran:
            hopeless.add(shape)
    return hopeless
