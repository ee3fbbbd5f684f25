"""Who is next: the order of the pods that wait, and whose kept room one of them may take."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from heapq import heapify, heappop, heapreplace, merge

import numpy as np

from gpuslice.domain.inventory import Gpu
from gpuslice.scheduling.pods import PendingPod
from gpuslice.scheduling.promise import Promise
from gpuslice.scheduling.state.books import Books
from gpuslice.scheduling.teams.places import Numbers

NO_TEAM = -1
# In place of their team's number, for the pods that wait behind those of every team.
LAST = -2
# Given the places of one team's pods, in order, it returns those that are of use.
Sieve = Callable[[Numbers], Iterator[int]]


def waiting_order(
    books: Books, by_rank: Iterable[PendingPod], gpus: Sequence[Gpu] | None = None
) -> Iterator[PendingPod]:
    """By their teams' places on these cards. It follows the books as pods are given room."""
    if not books.teams:
        return iter(by_rank)
    pods = list(by_rank)
    numbers = np.array([number_of(books, pod) for pod in pods], np.int64)
    gpus = books.ledger.placer.charged_kinds() if gpus is None else gpus
    return map(pods.__getitem__, in_turn(books, numbers, gpus, lambda some: iter(some.tolist())))


def number_of(books: Books, pod: PendingPod) -> int:
    team = books.teams.of(pod.spec)
    return LAST if pod.spec.marks.goes_last else team.number if team else NO_TEAM


def in_turn(books: Books, numbers: Numbers, gpus: Sequence[Gpu], sieve: Sieve) -> Iterator[int]:
    """`numbers` are the teams of some pods, by rank. The answers are places in that list.

    A team's pods are looked at only when its turn comes. Those in no team go by rank alone.
    """
    numbers = np.maximum(numbers, NO_TEAM)
    in_teams = _teams_in_turn(books, numbers, gpus, sieve)
    return merge(sieve(np.flatnonzero(numbers == NO_TEAM)), in_teams)


def _teams_in_turn(
    books: Books, numbers: Numbers, gpus: Sequence[Gpu], sieve: Sieve
) -> Iterator[int]:
    by_team = np.argsort(numbers, kind="stable")
    starts = np.flatnonzero(np.diff(numbers[by_team], prepend=NO_TEAM))
    ends, teams = np.append(starts[1:], len(numbers)), numbers[by_team[starts]]
    # For each team that has pods left: its index in those arrays, and its next pod.
    left, heads = np.arange(len(starts)), by_team[starts]
    lines: dict[int, Iterator[int]] = {}
    while len(left):
        places, version = books.places.of(teams[left], gpus), books.teams.version
        heap = list(zip(*places.tolist(), heads[left].tolist(), left.tolist(), strict=True))
        heapify(heap)
        while heap and version == books.teams.version:
            *place, head, at = heap[0]
            if at in lines:
                yield head
                books.teams.refresh()
            else:
                lines[at] = sieve(by_team[starts[at] : ends[at]])
            if (head := next(lines[at], None)) is None:
                heappop(heap)
            else:
                heads[at] = head
                heapreplace(heap, (*place, head, at))
        left = np.array([entry[-1] for entry in heap], np.int64)


def outranks(books: Books, pods: Sequence[PendingPod], nomination: Promise, *, older: bool) -> bool:
    """Whether a pod, or a gang's members, may take room that is kept for another.

    `older` is whether they stand before it in line, which does not count once it cost victims.
    """
    spec = pods[0].spec
    if spec.marks.goes_last or nomination.marks.spare_core:
        return bool(nomination.marks.spare_core and not spec.marks.spare_core)
    if nomination.reserved and books.fitter.is_inside_min(pods):
        return True
    if books.teams.are_rivals(spec, nomination):
        return False
    if nomination.priority != spec.priority:
        return nomination.priority < spec.priority
    return older and not nomination.preempted
