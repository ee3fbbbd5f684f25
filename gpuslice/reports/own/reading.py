"""Answers from a namespace's GpuReport, for a user who may not read the cluster."""

import time
from collections.abc import Awaitable, Callable, Mapping
from http import HTTPStatus
from typing import TypeVar

from msgspec.structs import asdict, replace

from gpuslice.domain.duration import readable_duration
from gpuslice.domain.errors import UserError
from gpuslice.kube.api import Api, ApiError
from gpuslice.kube.objects import Pod
from gpuslice.kube.optional import is_served
from gpuslice.kube.salvage import decode_object
from gpuslice.reports.explain.dry_run import DryRun
from gpuslice.reports.explain.explanation import Explanation
from gpuslice.reports.own.ceilings import Ceilings
from gpuslice.reports.own.offers import Offers
from gpuslice.reports.own.prospects import (
    Age,
    InLine,
    NamespaceUsage,
    Outlook,
    outlook,
    placed_in_line,
)
from gpuslice.reports.own.stored import (
    GPU_REPORTS,
    NAME,
    NamespaceReport,
    ReportObject,
    decode,
)
from gpuslice.reports.own.waits import RecentWait, Waits
from gpuslice.reports.snapshot import Snapshot
from gpuslice.reports.status.cards import Selection, Usage, totals_of, usage_of
from gpuslice.reports.status.teams import teams_of
from gpuslice.reports.usage.metering import Metering, SliceUse, UnreadNode
from gpuslice.reports.usage.period import timestamp

T = TypeVar("T")

# More than twice the time after which the reporter renews a report.
STALE_SECONDS = 300
MOST_KINDS = 5
PARTIAL = "the report is full, so it leaves out some pods and cards"


async def whole_or_own(
    whole: Callable[[Api], Awaitable[T]], own: Callable[[Api], Awaitable[T]], api: Api
) -> T:
    """The answer from the cluster itself, for a user who may read that."""
    try:
        return await whole(api)
    except ApiError as error:
        if not (error.status == HTTPStatus.FORBIDDEN and await is_served(api, GPU_REPORTS)):
            raise
    return await own(api)


async def find_report(api: Api, namespace: str) -> NamespaceReport | None:
    try:
        body = await api.find(GPU_REPORTS, NAME, namespace)
    except ApiError as error:
        if error.status != HTTPStatus.FORBIDDEN:
            raise
        raise UserError(
            f"you may read neither the cluster's Devices, nodes and pods, nor the GpuReport of "
            f"namespace {namespace}; with -n, name a namespace in which you have the role view"
        ) from None
    return None if body is None else decode(decode_object(body, ReportObject))


async def read_report(api: Api, namespace: str) -> NamespaceReport:
    if report := await find_report(api, namespace):
        return report
    raise UserError(
        f"namespace {namespace} has no GpuReport; gpuslice-reporter writes one "
        "within a minute of its first GPU pod or its quota"
    )


async def recent_waits(api: Api, snapshot: Snapshot, namespace: str) -> list[RecentWait]:
    """The reporter also remembers the pods that have ended."""
    try:
        report = await find_report(api, namespace)
    except UserError:
        report = None
    if report and not age_of(report.at).stale:
        return report.recent_waits
    return Waits(snapshot.pods.values()).recent(snapshot.now)


async def with_prospects(
    api: Api, dry_run: DryRun, pod: Pod, explain: Callable[[], Awaitable[Explanation]]
) -> Outlook:
    """For a user who reads the cluster itself. The line is read first, as `explain` changes it."""
    snapshot, namespace = dry_run.snapshot, pod.metadata.namespace
    places = {it.metadata.uid: at for at, _, pods in placed_in_line(dry_run) for it in pods}
    teams, waits = teams_of(snapshot, namespace), await recent_waits(api, snapshot, namespace)
    place, length = places.get(pod.metadata.uid, 0), max(places.values(), default=0)
    return outlook(await explain(), pod, place=place, of=length, teams=teams, waits=waits)


def age_of(at: float) -> Age:
    seconds = int(time.time() - at)
    # A clock that is far behind cannot tell.
    return Age(time=timestamp(at), seconds=max(0, seconds), stale=abs(seconds) > STALE_SECONDS)


def age_sentence(age: Age) -> str:
    when = f"{age.time}, {readable_duration(age.seconds)} ago"
    if not age.stale:
        return when
    return f"{when}, which is out of date: gpuslice-reporter has stopped or is behind"


def notes_on(report: NamespaceReport) -> list[str]:
    """For an answer that has no field for its age."""
    return [f"as of {age_sentence(age_of(report.at))}", *[PARTIAL] * report.partial]


def metering_in(report: NamespaceReport, wanted: Selection, idle_after: int) -> Metering:
    def judged(it: SliceUse) -> SliceUse:
        quiet = it.idle_seconds
        return it if quiet is None else replace(it, idle=it.offered or quiet >= idle_after)

    def chosen(nodes: list[UnreadNode], why: str) -> list[UnreadNode]:
        return [replace(it, reason=why) for it in nodes if wanted.has_node(it.name)]

    own = report.metering
    return replace(
        own,
        slices=[judged(it) for it in own.slices if wanted.has_node(it.node)],
        unread_nodes=chosen(own.unread_nodes, "its Device has no current record of use"),
        recorded_nodes=chosen(own.recorded_nodes, "you may not ask the agents"),
    )


def with_offers(
    usage: Usage,
    snapshot: Snapshot,
    namespace: str,
    waits: list[RecentWait],
    ceilings: Mapping[str, Ceilings],
) -> NamespaceUsage:
    offers = Offers(snapshot, usage_of(snapshot, Selection()), ceilings).to(namespace)
    return NamespaceUsage(**asdict(usage), starts_now=offers, recent_waits=waits)


def without_age(usage: Usage) -> Usage:
    """It keeps the time, and whether that is too long ago."""
    if isinstance(usage, NamespaceUsage) and usage.as_of:
        return replace(usage, as_of=replace(usage.as_of, seconds=0))
    return usage


def usage_in(report: NamespaceReport, wanted: Selection) -> NamespaceUsage:
    nodes = [
        replace(node, cards=cards)
        for node in report.usage.nodes
        if wanted.has_node(node.name) and (cards := [*filter(wanted.has_card, node.cards)])
    ]
    totals = totals_of(nodes, report.usage.totals.waiting_pods)
    firsts = ((it, next(iter(it.places.values()))) for it in report.waiting)
    line = [InLine(pod=it.pod, place=at, pods=len(it.places)) for it, at in firsts if at]
    return NamespaceUsage(
        **asdict(replace(report.usage, nodes=nodes, totals=totals)),
        starts_now=report.starts_now,
        recent_waits=report.recent_waits,
        next_in_line=line[:MOST_KINDS],
        in_line=report.in_line,
        as_of=age_of(report.at),
        partial=report.partial,
    )
