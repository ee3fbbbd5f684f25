"""A namespace's GpuReport: what is in it, and its stored form."""

import base64
import binascii
import zlib

import msgspec
from msgspec.structs import replace

from gpuslice.domain.errors import UserError
from gpuslice.kube.api import Json
from gpuslice.kube.objects import Fields, KubeObject
from gpuslice.kube.resources import Resource
from gpuslice.reports.base import Report
from gpuslice.reports.explain.explanation import Explanation, Obstacle
from gpuslice.reports.own.offers import Offer
from gpuslice.reports.own.tally import Tally
from gpuslice.reports.own.waits import RecentWait
from gpuslice.reports.status.cards import Usage
from gpuslice.reports.usage.metering import Metering
from gpuslice.reports.usage.period import timestamp

GPU_REPORTS = Resource("/apis/gpuslice.io/v1alpha1", "gpureports")
NAME = "gpuslice"
VERSION = 1
MAX_STORED_BYTES = 256 << 10
_MAX_PLAIN_BYTES = 32 << 20
_NODES_NAMED = 3
_MOST_ROWS = 20
_LONGEST_ROW = 2_000


class BriefObstacle(Obstacle, kw_only=True):
    # Beside the few in `nodes`.
    more_nodes: int = 0

    @property
    def sentence(self) -> str:
        nodes = self.nodes + [""] * self.more_nodes
        return Obstacle(reason=self.reason, about_gpus=self.about_gpus, nodes=nodes).sentence


class Told(Report, kw_only=True):
    """An explanation whose size does not grow with the cluster."""

    # When the cluster was read for it.
    at: float
    without_obstacles: Explanation
    obstacles: list[BriefObstacle]

    @classmethod
    def of(cls, told: Explanation, at: float) -> "Told":
        obstacles = [
            BriefObstacle(
                reason=it.reason,
                about_gpus=it.about_gpus,
                nodes=it.nodes[:_NODES_NAMED],
                more_nodes=len(it.nodes[_NODES_NAMED:]),
            )
            for it in told.obstacles[:_MOST_ROWS]
        ]
        advice = [it[:_LONGEST_ROW] for it in told.advice[:_MOST_ROWS]]
        rest = replace(told, obstacles=[], advice=advice, summary=told.summary[:_LONGEST_ROW])
        return cls(at=at, without_obstacles=rest, obstacles=obstacles)

    @property
    def explanation(self) -> Explanation:
        return replace(self.without_obstacles, obstacles=self.obstacles)


class Alike(Report, kw_only=True):
    """Waiting pods of which the same is to be said."""

    # The name of the first.
    pod: str
    # By `short_uid`: the place in the cluster's line, which is 0 for a pod that is not in it.
    places: dict[str, int]
    # None until its turn to be explained has come.
    told: Told | None = None


class NamespaceReport(Report, kw_only=True):
    # When the cluster was read for it, in seconds since 1970.
    at: float
    # Of the cards that its pods use.
    usage: Usage
    metering: Metering
    starts_now: list[Offer]
    # How many pods and gangs wait in the cluster. 0 where none of its own does.
    in_line: int
    waiting: list[Alike]
    recent_waits: list[RecentWait]
    tally: Tally
    # Whether some of its pods and cards were left out, for lack of room.
    partial: bool = False


class _Spec(Fields):
    version: int = 0
    data: str = ""


class ReportObject(KubeObject):
    spec: _Spec = msgspec.field(default_factory=_Spec)


def short_uid(uid: str) -> str:
    """48 random bits."""
    return uid[-12:]


def encode(report: NamespaceReport) -> Json:
    """The object's spec."""
    while True:
        plain = msgspec.json.encode(report)
        data = base64.b64encode(zlib.compress(plain)).decode()
        if len(data) <= MAX_STORED_BYTES and len(plain) <= _MAX_PLAIN_BYTES:
            waiting = report.usage.totals.waiting_pods
            return {
                "version": VERSION,
                "time": timestamp(report.at),
                "waitingPods": waiting,
                "data": data,
            }
        report = _smaller(report)


def decode(stored: ReportObject) -> NamespaceReport:
    what = f"the GpuReport of namespace {stored.metadata.namespace}"
    if stored.spec.version != VERSION:
        raise UserError(
            f"{what} has format {stored.spec.version}, and this gpuslice reads {VERSION}; "
            "install the version that the cluster runs"
        )
    try:
        plain = zlib.decompressobj().decompress(
            base64.b64decode(stored.spec.data), _MAX_PLAIN_BYTES
        )
        return msgspec.json.decode(plain, type=NamespaceReport)
    except (binascii.Error, zlib.error, ValueError, RecursionError) as error:
        raise UserError(f"{what} cannot be read: {str(error)[:200]}") from None


def _smaller(report: NamespaceReport) -> NamespaceReport:
    """Without the last quarter of its largest list."""
    usage, metering, tally = replace(report.usage), replace(report.metering), replace(report.tally)
    waiting = [replace(it) for it in report.waiting]
    report = replace(
        report, usage=usage, metering=metering, tally=tally, waiting=waiting, partial=True
    )
    parts: list[tuple[object, str]] = [
        (part, name)
        for part in (usage, metering, tally, report)
        for name in part.__struct_fields__
        if isinstance(getattr(part, name), list)
    ]
    owner, name = max(parts, key=lambda it: len(zlib.compress(msgspec.json.encode(getattr(*it)))))
    items = getattr(owner, name)
    longest = max(waiting, key=lambda it: len(it.places), default=None)
    if items is waiting and longest and len(longest.places) > 1000:
        longest.places = dict([*longest.places.items()][: len(longest.places) * 3 // 4])
    elif name == "hours":  # The latest matter most.
        tally.hours = items[len(items) // 4 + 1 :]
    else:
        setattr(owner, name, items[: len(items) * 3 // 4])
    return report
