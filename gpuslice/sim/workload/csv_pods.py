"""A pod list with times, and perhaps with priorities, gangs, teams and consent to move."""

import re
from collections import Counter
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

from msgspec.structs import replace

from gpuslice.domain.gang import MAX_GANG_SIZE
from gpuslice.formats.csv_table import Row, read_rows
from gpuslice.sim.workload.csv_trace import OPTIONAL_POD_COLUMNS, POD_COLUMNS, pod_in, pods_for
from gpuslice.sim.workload.jobs import DEFAULT_TEAM, TimedPod
from gpuslice.sim.workload.trace import TraceNode

_TIMES = _CREATED, _DELETED = "creation_time", "deletion_time"
_OPTIONAL = (*OPTIONAL_POD_COLUMNS, "priority", "gang", "team", "movable")
# Milliseconds since 1970 are beyond it, and would else be taken for seconds.
_MAX_SECONDS = 10**10
_MAX_PRIORITY = 2**31 - 1
_NAMESPACE = re.compile(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?")
_CONSENT = {
    "": None,
    **dict.fromkeys(("true", "t", "yes", "y", "1"), True),
    **dict.fromkeys(("false", "f", "no", "n", "0"), False),
}


def read_timed_pods(path: Path, nodes: Sequence[TraceNode]) -> list[TimedPod]:
    pods, members, dated = [], Counter[tuple[str, str]](), None
    for row in read_rows(path, POD_COLUMNS, _OPTIONAL, _TIMES):
        if dated is None:
            dated = "-" in row.text(_CREATED)[1:5]
        pods.append(pod := _timed_pod(row, dated))
        members[pod.team, pod.gang] += 1
        if pod.gang and members[pod.team, pod.gang] > MAX_GANG_SIZE:
            raise row.error("gang", f"it has more than {MAX_GANG_SIZE} pods, which is the limit")
    requests = pods_for(nodes, [pod.request for pod in pods], path)
    return [replace(pod, request=it) for pod, it in zip(pods, requests, strict=True)]


def _timed_pod(row: Row, dated: bool) -> TimedPod:
    if row.text(_CREATED) and not row.text(_DELETED):
        raise row.error(_DELETED, "the cell is empty; if the pod still runs, write the trace's end")
    created, deleted = (_seconds(row, column, dated) for column in _TIMES)
    if deleted < created:
        raise row.error(_DELETED, f"it is before the {_CREATED}")
    if (consent := row.text("movable").lower()) not in _CONSENT:
        raise row.error("movable", f"{consent[:40]!r} is neither true nor false")
    if not _NAMESPACE.fullmatch(team := row.text("team").lower() or DEFAULT_TEAM):
        raise row.error("team", f"{team[:40]!r} is not a namespace; use a to z, digits and dashes")
    return TimedPod(
        request=pod_in(row),
        created=created,
        run_time=deleted - created,
        priority=row.number("priority", _MAX_PRIORITY, 0, least=-_MAX_PRIORITY - 1),
        team=team,
        gang=row.text("gang"),
        movable=_CONSENT[consent],
    )


def _seconds(row: Row, column: str, dated: bool) -> int:
    """`dated` is whether the file's first time is a date. All must then be."""
    text = row.text(column)
    if not dated and not any(mark in text for mark in ":/"):
        return row.number(column, _MAX_SECONDS)
    try:
        moment = datetime.fromisoformat(text) if dated and "-" in text else None
    except ValueError:
        moment = None
    if moment is None:
        forms = "write all times in seconds, or all as in 2025-03-01T09:30:00Z"
        raise row.error(column, f"cannot read {text[:40]!r}; {forms}")
    return int(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp())
