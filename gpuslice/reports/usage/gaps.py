"""The times of which Prometheus knows nothing."""

import re
from collections.abc import Iterable

import numpy as np

from gpuslice.reports.base import Report
from gpuslice.reports.usage.period import STEP_SECONDS, timestamp
from gpuslice.reports.usage.tallies import History
from gpuslice.reports.usage.tenures import Tenure


class Gap(Report, kw_only=True):
    # None if no node was heard of.
    node: str | None
    start: str
    end: str
    seconds: int


def gaps_of(history: History, tenures: Iterable[Tenure]) -> list[Gap]:
    """The longest first. A node that joins or leaves with no slice on it makes no gap."""
    period = history.period
    anyone = np.logical_or.reduce([np.frombuffer(it, bool) for it in history.heard.values()])
    origin = period.end - len(anyone) * STEP_SECONDS
    held: dict[str, tuple[float, float]] = {}
    for it in tenures:
        start, end = held.get(it.info.node, (it.info.start, it.end))
        held[it.info.node] = min(start, it.info.start), max(end, it.end)

    def silences(heard: bytes) -> list[tuple[int, int]]:
        spans = (match.span() for match in re.finditer(b"\0+", heard))
        return [(origin + a * STEP_SECONDS, origin + b * STEP_SECONDS) for a, b in spans]

    found: list[tuple[str | None, int, int]] = [(None, *it) for it in silences(anyone.tobytes())]
    for node, heard in sorted(history.heard.items()):
        joined = origin + heard.find(1) * STEP_SECONDS
        left = origin + (heard.rfind(1) + 1) * STEP_SECONDS
        first, last = held.get(node, (period.end, 0))
        for start, end in silences((np.frombuffer(heard, bool) | ~anyone).tobytes()):
            not_yet = end <= joined and first >= end
            gone = start >= left and last < left - STEP_SECONDS
            if not (any(heard) and (not_yet or gone)):
                found.append((node, start, end))
    clipped = ((node, max(start, period.start), end) for node, start, end in found)
    gaps = (
        Gap(node=node, start=timestamp(start), end=timestamp(end), seconds=end - start)
        for node, start, end in clipped
    )
    return sorted(gaps, key=lambda it: -it.seconds)
