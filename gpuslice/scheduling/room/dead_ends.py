"""The searches for victims that found none, and would find none again while nothing changes."""

from typing import NamedTuple

from gpuslice.scheduling.gangs.planner import Task
from gpuslice.scheduling.plan import NO_FACTS, Blocked, Facts, Protection, Remedy
from gpuslice.scheduling.state.books import Books

# The others end by themselves, or without our being told.
_LASTING = {Protection.MIN, Protection.LABEL, Protection.CRITICAL, Protection.GANG}
# In case the answer did depend on the time.
_TRUSTED_SECONDS = 300.0


class Search(NamedTuple):
    task: Task
    remedy: Remedy
    facts: Facts
    # Of the books when it began.
    version: tuple[int, ...]


class DeadEnds:
    def __init__(self, books: Books) -> None:
        self._books = books
        self._version: tuple[int, ...] = ()
        # By the UID of the first pod: all that was asked, the answer, and until when it holds.
        self._known: dict[tuple[str, Remedy], tuple[object, Blocked, float]] = {}

    def answer(self, search: Search, now: float) -> Blocked | None:
        known = self._known.get(_key(search)) if self._may_repeat(search) else None
        return known[1] if known and now < known[2] and known[0] == _question(search) else None

    def note(self, search: Search, blocked: Blocked, now: float) -> None:
        if self._may_repeat(search) and _LASTING.issuperset(blocked.protected.values()):
            self._known[_key(search)] = _question(search), blocked, now + _TRUSTED_SECONDS

    def _may_repeat(self, search: Search) -> bool:
        books = self._books
        if self._version != books.version:
            self._version, self._known = books.version, {}
        is_still = not (books.ledger.leaving or books.ledger.bursts or books.offers.any_idle)
        by_the_books = (
            search.remedy in (Remedy.RECLAIM, Remedy.PREEMPT) and search.facts == NO_FACTS
        )
        return is_still and by_the_books and search.version == self._version


def _key(search: Search) -> tuple[str, Remedy]:
    return search.task.pods[0].uid, search.remedy


def _question(search: Search) -> object:
    task = search.task
    return [pod.spec for pod in task.pods], task.needs, task.barred, task.only
