"""What happened in one run."""

from collections import Counter
from dataclasses import dataclass, field

from gpuslice.domain.reasons import Reason
from gpuslice.sim.workload.jobs import Job


@dataclass(eq=False, slots=True)
class Story:
    """Of one job that has arrived."""

    job: Job
    measured: bool
    # Whether it would run on the empty cluster. If not, it is never created.
    fits: bool = True
    ran: bool = False
    # In all, also after evictions.
    waited: float = 0.0
    # The pods that were moved to make room for it.
    moves: int = 0


@dataclass
class Record:
    """Volumes are in percent of a GPU, and times in seconds."""

    # The measured time.
    start: float | None = None
    end: float | None = None
    stories: list[Story] = field(default_factory=list)
    # From each time on: the volume that runs or waits, and the volume that is bound.
    levels: list[tuple[float, float, float]] = field(default_factory=list)
    # From when and until when a volume was held for nothing.
    losses: list[tuple[float, float, float]] = field(default_factory=list)
    # The rest is only of the measured time.
    lost_work: float = 0.0
    evictions: Counter[Reason] = field(default_factory=Counter)
    moved_at: list[float] = field(default_factory=list)
    reservations: int = 0

    @property
    def measuring(self) -> bool:
        return self.start is not None and self.end is None
