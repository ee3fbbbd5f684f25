"""Who is next: the order of the pods that wait, and whose kept room one of them may take."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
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
    pods = list(by_rank)
    if not (books.teams and pods[1:]):
        return iter(pods)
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
    return merge(sieve((numbers == NO_TEAM).nonzero()[0]), in_teams)


def _teams_in_turn(
    books: Books, numbers: Numbers, gpus: Sequence[Gpu], sieve: Sieve
) -> Iterator[int]:
    by_team = np.argsort(numbers, kind="stable")
    padded = np.concatenate([[NO_TEAM], numbers[by_team], [LAST]])
    (edges,) = (padded[1:] != padded[:-1]).nonzero()
    starts, ends, teams = edges[:-1], edges[1:], padded[edges[:-1] + 1]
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


class Contender:
    """A pod, or a gang's members, that would take room which is kept for others."""

    def __init__(self, books: Books, pods: Sequence[PendingPod]) -> None:
        """It serves until the books change."""
        self._books = books
        self._pods = pods

    @cached_property
    def _is_inside_min(self) -> bool:
        return self._books.fitter.is_inside_min(self._pods)

    def outranks(self, nomination: Promise, *, older: bool) -> bool:
        """`older` is whether it is ahead in line, which does not count once that cost victims."""
        spec = self._pods[0].spec
        if spec.marks.goes_last or nomination.marks.spare_core:
            return bool(nomination.marks.spare_core and not spec.marks.spare_core)
        if nomination.reserved and self._is_inside_min:
            return True
        if self._books.teams.are_rivals(spec, nomination):
            return False
        if nomination.priority != spec.priority:
            return nomination.priority < spec.priority
        return older and not nomination.preempted
