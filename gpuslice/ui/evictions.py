"""The history of evictions, as the page lists it."""

import asyncio
import time

from gpuslice.domain.errors import UserError
from gpuslice.kube import history
from gpuslice.kube.api import Api
from gpuslice.kube.history_records import KEEP
from gpuslice.reports.base import Report
from gpuslice.reports.history import Eviction, ForbiddenError, read_history
from gpuslice.ui.board import Board

MOST_LISTED = 2_000
_EVERY_SECONDS = 5
# As many times as long as a reading took, since each lists every namespace's history.
_REST = 20


class Evictions(Report, kw_only=True):
    total: int = 0
    # The newest first.
    entries: list[Eviction] = []
    days: int = KEEP.days
    # Why there may be others.
    problem: str = ""


NOT_ALLOWED = Evictions(problem=f"you may not read the ConfigMap {history.NAME}")


def evictions_view(oldest_first: list[Eviction]) -> Evictions:
    return Evictions(total=len(oldest_first), entries=oldest_first[::-1][:MOST_LISTED])


async def follow_evictions(api: Api, board: Board) -> None:
    """Of every namespace, while a page is open."""
    last = Evictions()
    while True:
        await board.until_wanted("evictions")
        started = time.monotonic()
        try:
            last = evictions_view((await read_history(api, None)).evictions)
        except ForbiddenError:
            last = NOT_ALLOWED
        except UserError as error:
            last = Evictions(total=last.total, entries=last.entries, problem=str(error))
        board.post("evictions", last)
        rest = 0 if last.problem else _REST * (time.monotonic() - started)
        await asyncio.sleep(min(max(_EVERY_SECONDS, rest), 60))
