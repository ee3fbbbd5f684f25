"""What a waiting pod can expect: its place in line, its team's share, and the waits of its like."""

from collections.abc import Iterable, Iterator, Sequence

from msgspec.structs import asdict

from gpuslice.kube.marks import marks_of
from gpuslice.kube.objects import Pod
from gpuslice.reports.base import Report
from gpuslice.reports.explain.dry_run import DryRun
from gpuslice.reports.explain.explanation import Explanation
from gpuslice.reports.explain.line import in_line, waiting_in
from gpuslice.reports.explain.pods import ExplainedPod
from gpuslice.reports.own.offers import Offer
from gpuslice.reports.own.waits import RecentWait, size_of
from gpuslice.reports.status.cards import Usage
from gpuslice.reports.status.teams import TeamUse


class Age(Report, kw_only=True):
    """Of an answer that comes from a GpuReport."""

    time: str
    seconds: int
    # Whether it should have been renewed by now.
    stale: bool


class Outlook(Explanation, kw_only=True):
    # Among so many pods and gangs. 0 for a pod that is not in line.
    place: int = 0
    in_line: int = 0
    team: TeamUse | None = None
    recent_wait: RecentWait | None = None
    as_of: Age | None = None


class InLine(Report, kw_only=True):
    pod: str
    place: int
    # With the pods like it.
    pods: int


class NamespaceUsage(Usage, kw_only=True):
    starts_now: list[Offer]
    recent_waits: list[RecentWait]
    next_in_line: list[InLine] = []
    in_line: int = 0
    as_of: Age | None = None
    partial: bool = False


def placed_in_line(dry_run: DryRun) -> Iterator[tuple[int, str, list[ExplainedPod]]]:
    """Each waiting pod or gang after its place, which is 0 behind a scheduling gate."""
    place = 0
    for gang, pods in in_line(dry_run, waiting_in(dry_run)):
        is_gated = all(it.spec.scheduling_gates for it in pods)
        place += not is_gated
        yield 0 if is_gated else place, gang, pods


def outlook(
    told: Explanation,
    pod: Pod,
    *,
    place: int,
    of: int,
    teams: Sequence[TeamUse],
    waits: Iterable[RecentWait],
    age: Age | None = None,
) -> Outlook:
    """`teams` are those open to the pod's namespace."""
    parents, named = {it.parent for it in teams}, marks_of(pod.metadata).team
    leaves, size = [it for it in teams if it.name not in parents], size_of(pod)
    own = [
        it
        for it in leaves
        if (it.name == named if named else pod.metadata.namespace in it.namespaces)
    ]
    return Outlook(
        **asdict(told),
        place=place,
        in_line=of,
        team=own[0] if len(own) == 1 else None,
        recent_wait=next((it for it in waits if it.size == size), None),
        as_of=age,
    )
