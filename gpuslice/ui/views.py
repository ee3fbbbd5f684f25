"""What the page is sent besides the report of `status`."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from msgspec.structs import replace

from gpuslice.kube.objects import Pod
from gpuslice.reports.base import Report, listed
from gpuslice.reports.explain.explanation import Explanation
from gpuslice.reports.own.waits import RecentWait
from gpuslice.reports.usage.metering import Metering, SliceUse

_MOST_ROWS = 10


class Cluster(Report, kw_only=True):
    name: str
    # Why it cannot be read now.
    problem: str = ""


class _Measured(Report, kw_only=True):
    """One pod's use of one card. None means unknown."""

    uuid: str
    pod: str
    core: int | None
    memory_bytes: int | None
    idle_seconds: int | None
    idle: bool | None
    over_core: bool


class _Use(Report, kw_only=True):
    # Without those of which nothing is known.
    slices: list[_Measured]
    problems: list[str]


class Waiter(Report, kw_only=True):
    namespace: str
    # Empty for a single pod.
    gang: str
    # Each as NAMESPACE/NAME.
    pods: list[str]
    # These are empty until it has been explained. The sections are those that `explain` prints.
    verdict: str = ""
    summary: str = ""
    sections: dict[str, list[str]] = {}
    # When the cluster was read for them, in seconds since 1970.
    at: float = 0
    # It is so far back that it is explained only when somebody asks.
    on_demand: bool = False
    # Behind a scheduling gate, it has no place in line.
    gated: bool = False
    # These two are for a namespace's page, which is not sent the rest of the line.
    place: int = 0
    recent_wait: RecentWait | None = None


class Waiting(Report, kw_only=True):
    total: int = 0
    entries: list[Waiter] = []
    # When the line was read.
    at: float = 0
    # Why it is not current. The entries are then the last that were known.
    problem: str = ""


def use_view(metering: Metering) -> Report:
    """A bar has one slice for all of a pod's containers."""
    containers: dict[tuple[str, str], list[SliceUse]] = defaultdict(list)
    for it in metering.slices:
        containers[it.uuid, f"{it.namespace}/{it.pod}"].append(it)
    measured = (_measured(*key, uses) for key, uses in containers.items())
    unread: dict[str, list[str]] = defaultdict(list)
    for node in metering.unread_nodes:
        unread[node.reason].append(node.name)
    commonest = sorted(unread.items(), key=lambda it: -len(it[1]))
    problems = [f"Cannot read {listed(nodes, 2)}: {why}" for why, nodes in commonest]
    if recorded := metering.recorded_nodes:
        where = listed([it.name for it in recorded], 2)
        problems.append(f"Use on {where} is from the Device's last record: {recorded[0].reason}")
    return _Use(
        slices=[it for it in measured if (it.core, it.memory_bytes) != (None, None)],
        problems=_first(problems, 3),
    )


def _measured(uuid: str, pod: str, uses: list[SliceUse]) -> _Measured:
    idle = _if_known(min, (it.idle for it in uses))
    core = _if_known(sum, (it.used_core for it in uses))
    return _Measured(
        uuid=uuid,
        pod=pod,
        core=core,
        memory_bytes=_if_known(sum, (it.used_memory_bytes for it in uses)),
        idle_seconds=_if_known(min, (it.idle_seconds for it in uses)),
        idle=None if idle is None else bool(idle),
        over_core=core is not None and any(it.over_core for it in uses),
    )


def _if_known(combine: Callable[[list[int]], int], parts: Iterable[int | None]) -> int | None:
    every = list(parts)
    known = [it for it in every if it is not None]
    return combine(known) if known == every else None


def waiter_view(
    gang: str,
    pods: Sequence[Pod],
    told: Explanation | None,
    at: float = 0,
    *,
    on_demand: bool = False,
) -> Waiter:
    keys = [pod.metadata.key for pod in pods]
    gated = all(any(it.reason == "SchedulingGated" for it in p.status.conditions) for p in pods)
    waiter = Waiter(
        namespace=pods[0].metadata.namespace, gang=gang, pods=keys, on_demand=on_demand, gated=gated
    )
    if told is None:
        return waiter
    sections = {
        "Asks for": told.asks_for,
        "Would get": _first([it.sentence for it in told.placements]),
        "Evicts": [listed(told.evicts, _MOST_ROWS)] if told.evicts else [],
        "Why": _first([it.sentence for it in told.obstacles]),
        "Help": told.advice,
    }
    shown = {title: rows for title, rows in sections.items() if rows}
    return replace(waiter, verdict=told.verdict, summary=told.summary, sections=shown, at=at)


def _first(rows: list[str], most: int = _MOST_ROWS) -> list[str]:
    return rows[:most] + [f"And {len(rows) - most:,} more."] * (len(rows) > most)
