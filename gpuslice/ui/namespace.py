"""One namespace's page, from what its own engineers may read: its pods, GpuReport and history.

The pods are newer than the report, so they say who waits and who runs.
"""

import asyncio
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from http import HTTPStatus

from cachetools import LRUCache
from msgspec.structs import replace

from gpuslice.domain.errors import UserError
from gpuslice.kube.api import Api, ApiError
from gpuslice.kube.gangs import named_membership
from gpuslice.kube.informer import list_all
from gpuslice.kube.pods import UNFINISHED, footprint_on_node
from gpuslice.kube.resources import PODS
from gpuslice.kube.salvage import decode_object
from gpuslice.reports.base import Report
from gpuslice.reports.explain.gangs import is_member
from gpuslice.reports.explain.line import waits
from gpuslice.reports.explain.pods import ExplainedPod
from gpuslice.reports.history import ForbiddenError, read_history
from gpuslice.reports.own.offers import Offer
from gpuslice.reports.own.reading import age_of
from gpuslice.reports.own.sight import Sight
from gpuslice.reports.own.stored import (
    GPU_REPORTS,
    NAME,
    NamespaceReport,
    ReportObject,
    decode,
    short_uid,
)
from gpuslice.reports.own.waits import size_of
from gpuslice.reports.snapshot import snapshot_of
from gpuslice.reports.status.cards import Selection, usage_of
from gpuslice.reports.usage.metering import Metering
from gpuslice.ui.board import Board
from gpuslice.ui.evictions import NOT_ALLOWED, evictions_view
from gpuslice.ui.line import MOST_LISTED
from gpuslice.ui.views import Cluster, Waiter, Waiting, use_view, waiter_view

_MOST_BOARDS = 200
_EVERY_SECONDS = 1.5
# Less than a browser waits for us.
_PATIENCE_SECONDS = 15
# As many times as long as a reading took, so that a large namespace is read less often.
_REST = 5


class _Held(Report, kw_only=True):
    uuid: str
    core: int
    memory_bytes: int


class _Running(Report, kw_only=True):
    pod: str
    node: str
    # As kubectl has it: Pending, Running or Terminating.
    status: str
    slices: list[_Held]


class Own(Report, kw_only=True):
    running: list[_Running]
    starts_now: list[Offer] = []
    # How many pods and gangs wait in the whole cluster.
    in_line: int = 0
    # When the cluster was read for the report, in seconds since 1970. 0 if there is none.
    at: float = 0
    stale: bool = False
    partial: bool = False
    # Why the report cannot be read.
    problem: str = ""


@dataclass
class _Kept:
    board: Board = field(default_factory=Board)
    due: float = float("-inf")
    is_forbidden: bool = False
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)


class NamespaceBoards:
    """Each is read while somebody asks for it, once for all who do."""

    def __init__(self, api: Api, cluster: str, *, on_demand: bool) -> None:
        self._api, self._cluster, self._on_demand = api, cluster, on_demand
        self._kept = LRUCache[str, _Kept](_MOST_BOARDS)

    async def board_of(self, namespace: str) -> Board | None:
        """None if we may not list its pods."""
        kept = self._kept.setdefault(namespace, _Kept())
        async with kept.turn:
            if (started := time.monotonic()) >= kept.due:
                problem, rest, kept.is_forbidden = "", _EVERY_SECONDS, False
                try:
                    async with asyncio.timeout(_PATIENCE_SECONDS):
                        await self._read(namespace, kept.board)
                    rest = max(rest, _REST * (time.monotonic() - started))
                except TimeoutError:
                    problem = f"the API server did not answer within {_PATIENCE_SECONDS} s"
                except UserError as error:
                    problem, kept.is_forbidden = str(error), is_forbidden(error)
                kept.board.post("cluster", Cluster(name=self._cluster, problem=problem))
                kept.due = time.monotonic() + rest
        return None if kept.is_forbidden else kept.board

    async def _read(self, namespace: str, board: Board) -> None:
        pods = await list_all(self._api, PODS, ExplainedPod, namespace, UNFINISHED)
        report, problem = await self._report(namespace)
        try:
            history = (await read_history(self._api, namespace)).evictions
            board.post(
                "evictions", evictions_view(Sight(frozenset([namespace])).evictions(history))
            )
        except ForbiddenError:
            board.post("evictions", NOT_ALLOWED)
        post_namespace(board, report, pods, problem, on_demand=self._on_demand)
        board.confirm()

    async def _report(self, namespace: str) -> tuple[NamespaceReport | None, str]:
        try:
            body = await self._api.find(GPU_REPORTS, NAME, namespace)
        except ApiError as error:
            if not is_forbidden(error):
                raise
            return None, "you may not get its GpuReport, which the chart adds to the role view"
        try:
            return decode(decode_object(body, ReportObject)) if body else None, ""
        except UserError as error:
            return None, str(error)


def is_forbidden(error: Exception) -> bool:
    return isinstance(error, ApiError) and error.status == HTTPStatus.FORBIDDEN


def post_namespace(
    board: Board,
    report: NamespaceReport | None,
    pods: Sequence[ExplainedPod],
    problem: str = "",
    *,
    on_demand: bool = False,
) -> None:
    own = Own(running=list(_running(pods)), problem=problem)
    if report:
        own = replace(
            own,
            starts_now=report.starts_now,
            in_line=report.in_line,
            at=report.at,
            stale=age_of(report.at).stale,
            partial=report.partial,
        )
    board.post("own", own)
    board.post("usage", report.usage if report else usage_of(snapshot_of((), (), ()), Selection()))
    # All of a report's use is from the Devices' records, which is no news.
    board.post(
        "use", use_view(Metering(slices=report.metering.slices if report else [], unread_nodes=[]))
    )
    rows = [replace(it, on_demand=on_demand) for it in _rows(report, pods)]
    rows.sort(key=lambda it: (not it.place, it.place))
    board.post("waiting", Waiting(total=len(rows), entries=rows[:MOST_LISTED], at=own.at))


def _running(pods: Sequence[ExplainedPod]) -> Iterator[_Running]:
    for pod in (it for it in pods if it.spec.node_name):
        if shares := footprint_on_node(pod).shares:
            yield _Running(
                pod=pod.metadata.key,
                node=pod.spec.node_name,
                status="Terminating" if pod.metadata.deletion_timestamp else pod.status.phase,
                slices=[
                    _Held(uuid=uuid, core=it.core, memory_bytes=it.memory_bytes)
                    for uuid, it in shares
                ],
            )


def _rows(report: NamespaceReport | None, pods: Sequence[ExplainedPod]) -> Iterator[Waiter]:
    """One for a gang, and one for pods of which the report says the same."""
    groups = {uid: it for it in report.waiting for uid in it.places} if report else {}
    recent = {it.size: it for it in report.recent_waits} if report else {}
    rows: dict[tuple[str, object], list[ExplainedPod]] = {}
    for pod in filter(waits, pods):
        membership = named_membership(pod.metadata) if is_member(pod) else None
        group = groups.get(short_uid(pod.metadata.uid))
        kind = group.pod if group else pod.metadata.uid
        rows.setdefault((membership.name, "") if membership else ("", kind), []).append(pod)
    for (gang, _), members in rows.items():
        uids = (short_uid(it.metadata.uid) for it in members)
        places = {uid: groups[uid].places[uid] for uid in uids if uid in groups}
        members.sort(key=lambda it: places.get(short_uid(it.metadata.uid)) or float("inf"))
        told = next((groups[uid].told for uid in places), None)
        row = waiter_view(gang, members, told.explanation if told else None, told.at if told else 0)
        conditions = members[0].status.conditions
        tries = [it.message for it in conditions if it.type == "PodScheduled" and it.message]
        yield replace(
            row,
            sections={"Scheduler": tries} if tries and not told else row.sections,
            place=min(filter(None, places.values()), default=0),
            recent_wait=recent.get(size_of(members[0])),
        )
