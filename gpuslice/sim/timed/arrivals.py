"""When jobs arrive, and which of them are measured."""

import random
from collections.abc import Callable, Sequence
from enum import Enum, auto
from math import inf
from typing import Protocol

from gpuslice.sim.workload.jobs import Job

# With demand held, each phase has at least this many jobs, however short the trace.
LEAST_JOBS = 1_000


class Phase(Enum):
    WARMING_UP = auto()
    MEASURED = auto()
    # Jobs keep coming, so that the last measured ones do not find a cluster that drains.
    RUNNING_ON = auto()


class Arrivals(Protocol):
    @property
    def phase(self) -> Phase:
        """Of the job that was last taken."""

    @property
    def done(self) -> float:
        """From 0 to 1, which it reaches when the last measured job is taken."""

    @property
    def next_at(self) -> float:
        """When a job is due even if none ends."""

    @property
    def out_of_time(self) -> bool:
        """Whether to stop waiting for the measured jobs to start."""

    def take(self, now: float, demand: float) -> Job | None:
        """`demand` is the volume of the jobs that run or wait."""


class Replayed:
    """Each job once, at its own time."""

    phase = Phase.MEASURED
    out_of_time = False

    def __init__(self, jobs: Sequence[Job], scale: float) -> None:
        self._jobs = jobs
        self._times = [*((job.created - jobs[0].created) / scale for job in jobs), inf]
        self._taken = 0

    @property
    def done(self) -> float:
        return self._taken / len(self._jobs)

    @property
    def next_at(self) -> float:
        return self._times[self._taken]

    def take(self, now: float, demand: float) -> Job | None:
        if now < self.next_at:
            return None
        self._taken += 1
        return self._jobs[self._taken - 1]


class Held:
    """The jobs in order and round again, each as soon as the level of demand allows."""

    next_at = inf

    def __init__(
        self,
        jobs: Sequence[Job],
        admits: Callable[[Job, float], bool],
        filling: int,
        passes: int,
        seed: int,
    ) -> None:
        """`admits` is told the demand. About `filling` jobs make up the level."""
        self._jobs = jobs
        self._admits = admits
        self._first = random.Random(f"first job {seed}").randrange(len(jobs))
        self._taken = 0
        # A cluster that was filled in one go is packed better than one that pods have left.
        self._warm = max(2 * filling, LEAST_JOBS)
        self._measured = self._warm + passes * max(len(jobs), filling, LEAST_JOBS)
        self.most = self._measured + max(filling, LEAST_JOBS)

    @property
    def phase(self) -> Phase:
        if self._taken <= self._warm:
            return Phase.WARMING_UP
        return Phase.MEASURED if self._taken <= self._measured else Phase.RUNNING_ON

    @property
    def done(self) -> float:
        return min(self._taken / (self._measured + 1), 1.0)

    @property
    def out_of_time(self) -> bool:
        return self._taken == self.most

    def take(self, now: float, demand: float) -> Job | None:
        job = self._jobs[(self._first + self._taken) % len(self._jobs)]
        if self.out_of_time or not self._admits(job, demand):
            return None
        self._taken += 1
        return job
