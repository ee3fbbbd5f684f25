"""Who is next: the order of the pods that wait, and whose kept room one of them may take."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence

from gpuslice.domain.inventory import Gpu
from gpuslice.scheduling.pods import PendingPod
from gpuslice.scheduling.promise import Promise
from gpuslice.scheduling.state.books import Books
from gpuslice.scheduling.teams.usage import Team, Total


def waiting_order(
    books: Books, by_rank: Iterable[PendingPod], gpus: Sequence[Gpu] | None = None
) -> Iterator[PendingPod]:
    """The emptiest team's first, on these cards. It follows the books as pods are given room."""
    teams, lines = books.teams, dict[Team | None, deque[PendingPod]]()
    if not teams:
        yield from by_rank
        return
    for pod in by_rank:
        lines.setdefault(teams.of(pod.spec), deque()).append(pod)
    gpus = books.ledger.placer.kinds() if gpus is None else gpus
    fullness = {team: team.fullness(Total.CLAIMED, gpus) for team in lines if team}
    while lines:
        emptiest = min(fullness, key=lambda it: (fullness[it], lines[it][0].rank), default=None)
        team = min({emptiest, None} & lines.keys(), key=lambda it: lines[it][0].rank)
        yield lines[team].popleft()
        if team:
            teams.refresh()
            fullness[team] = team.fullness(Total.CLAIMED, gpus)
        if not lines[team]:
            del lines[team]
            fullness = {other: it for other, it in fullness.items() if other is not team}


def outranks(books: Books, pods: Sequence[PendingPod], nomination: Promise, *, older: bool) -> bool:
    """Whether a pod, or a gang's members, may take room that is kept for another.

    `older` is whether they stand before it in line, which does not count once it cost victims.
    """
    spec = pods[0].spec
    if nomination.reserved and books.fitter.is_inside_min(pods):
        return True
    if books.teams.are_rivals(spec, nomination):
        return False
    if nomination.priority != spec.priority:
        return nomination.priority < spec.priority
    return older and not nomination.preempted
