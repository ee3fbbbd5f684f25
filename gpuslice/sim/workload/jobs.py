"""Pods with their times, priorities, gangs and teams, and the cluster that they come to."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

from msgspec import Struct

from gpuslice.domain.team_quota import TeamQuota
from gpuslice.sim.workload.trace import Trace, TraceNode, TracePod

DEFAULT_TEAM = "default"


class TimedPod(Struct, frozen=True, kw_only=True):
    request: TracePod
    # In seconds.
    created: int = 0
    run_time: int
    priority: int = 0
    may_preempt: bool = True
    # Its namespace.
    team: str = DEFAULT_TEAM
    gang: str = ""
    # None leaves it to the run's setting.
    movable: bool | None = None


class Job(Struct, frozen=True):
    """A pod, or a gang. It gets work done only while all of its pods are bound."""

    pods: tuple[TimedPod, ...]

    @property
    def created(self) -> int:
        return min(pod.created for pod in self.pods)

    @property
    def run_time(self) -> int:
        return max(pod.run_time for pod in self.pods)

    @property
    def volume(self) -> float:
        return sum(pod.request.volume for pod in self.pods)

    @property
    def shape(self) -> Hashable:
        """All that decides whether it fits an empty cluster."""
        return tuple((pod.request, pod.team) for pod in self.pods)


@dataclass(frozen=True)
class Workload:
    nodes: Sequence[TraceNode]
    pods: Sequence[TimedPod]
    quotas: Sequence[TeamQuota] = ()

    @property
    def trace(self) -> Trace:
        return Trace(self.nodes, [pod.request for pod in self.pods])


def jobs_of(pods: Iterable[TimedPod]) -> list[Job]:
    """In order of creation."""
    grouped: dict[Hashable, list[TimedPod]] = {}
    for at, pod in enumerate(pods):
        grouped.setdefault((pod.team, pod.gang) if pod.gang else at, []).append(pod)
    return sorted((Job(tuple(some)) for some in grouped.values()), key=lambda job: job.created)
