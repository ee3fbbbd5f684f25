"""Means over time of what a run recorded."""

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from gpuslice.sim.timed.record import Record


class Stretch(Struct, frozen=True, kw_only=True):
    # Since the measuring began.
    until_hours: float
    gpu_demand_percent: float
    gpu_allocation_percent: float
    # The part of the cluster that is allocated to restarts, or to work that an eviction undid.
    lost_work_percent: float
    moves: int


def stretches(record: Record, gpus: int, count: int) -> list[Stretch]:
    """The measured time in equal parts. If it is one instant, that is the only part."""
    start, end = record.start or 0.0, record.end or 0.0
    edges = np.linspace(start, end, 1 + (count if end > start else 1))
    times, demand, allocated = np.array(record.levels).T
    since, until, volume = np.array([(0.0, 0.0, 0.0), *record.losses]).T
    turns = np.concatenate([since, until])
    order = np.argsort(turns, kind="stable")
    losing = np.concatenate([volume, -volume])[order].cumsum()
    series = (times, demand), (times, allocated), (turns[order], losing)
    percents = np.array([_means(at, values, edges) for at, values in series]).T / gpus
    moves = np.bincount(np.searchsorted(edges[1:-1], record.moved_at), minlength=len(percents))
    return [
        Stretch(
            until_hours=round(float(edge - start) / 3_600, 6),
            gpu_demand_percent=asked,
            gpu_allocation_percent=held,
            lost_work_percent=lost,
            moves=int(moved),
        )
        for edge, (asked, held, lost), moved in zip(
            edges[1:], abs(percents).round(3).tolist(), moves, strict=True
        )
    ]


def _means(
    times: NDArray[np.float64], values: NDArray[np.float64], edges: NDArray[np.float64]
) -> NDArray[np.float64]:
    """Between each two edges, of a value that stands from its time until the next."""
    at = np.searchsorted(times, edges, side="right") - 1
    if edges[0] == edges[-1]:
        return values[at[:1]]
    areas = np.concatenate([[0.0], (values[:-1] * np.diff(times)).cumsum()])
    means: NDArray[np.float64] = np.diff(areas[at] + values[at] * (edges - times[at])) / np.diff(
        edges
    )
    return means
