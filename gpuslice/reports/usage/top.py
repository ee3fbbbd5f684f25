"""Slices added up by pod, namespace, card or node, with the most idle first."""

from collections.abc import Callable, Iterable, Sequence

from gpuslice.reports.base import Report, naturally
from gpuslice.reports.usage.metering import Metering, SliceUse, UnreadNode, UntracedCard

_NAMES: dict[str, Callable[[SliceUse], str]] = {
    "pod": lambda it: f"{it.namespace}/{it.pod}",
    "namespace": lambda it: it.namespace,
    "card": lambda it: f"{it.node}/{it.uuid if it.minor is None else f'gpu-{it.minor}'}",
    "node": lambda it: it.node,
}


class TopRow(Report, kw_only=True):
    name: str
    slices: int
    idle_slices: int
    # Those whose compute is unknown. The use below is of the others, and None if there are none.
    unknown_slices: int
    granted_gpus: float
    idle_gpus: float
    granted_core: int
    used_core: int | None
    granted_memory_bytes: int
    # With the grants of those that have no limit. None if none has.
    limit_memory_bytes: int | None
    used_memory_bytes: int | None
    # How long none of its slices has done compute.
    idle_seconds: int | None
    opportunistic_slices: int
    # Those whose pods are past their idle timeout.
    offered_slices: int
    # Those that use more compute than they were granted.
    over_core_slices: int = 0


class Top(Report, kw_only=True):
    by: str
    idle_after_seconds: int
    rows: list[TopRow]
    # Of every slice that was asked about, idle or not.
    total: TopRow
    slices: list[SliceUse]
    unread_nodes: list[UnreadNode]
    recorded_nodes: list[UnreadNode]
    untraced_cards: list[UntracedCard]


def top_of(
    metering: Metering, by: str, idle_after: int, namespace: str | None, only_idle: bool
) -> Top:
    chosen = [it for it in metering.slices if namespace in (None, it.namespace)]
    listed = [it for it in chosen if it.idle or not only_idle]
    groups: dict[str, list[SliceUse]] = {}
    for each in listed:
        groups.setdefault(_NAMES[by](each), []).append(each)
    rows = [_row(name, slices) for name, slices in groups.items()]
    rows.sort(key=lambda it: (-it.idle_gpus, -it.granted_gpus, naturally(it.name)))
    used = {it.uuid for it in chosen}
    untraced = (it for it in metering.untraced_cards if namespace is None or it.uuid in used)
    return Top(
        by=by,
        idle_after_seconds=idle_after,
        rows=rows,
        total=_row("", chosen),
        slices=listed,
        unread_nodes=metering.unread_nodes,
        recorded_nodes=metering.recorded_nodes,
        untraced_cards=sorted(untraced, key=lambda it: -it.memory_bytes),
    )


def _row(name: str, slices: Sequence[SliceUse]) -> TopRow:
    quiet = [it.idle_seconds for it in slices if it.idle_seconds is not None]
    return TopRow(
        name=name,
        slices=len(slices),
        idle_slices=sum(bool(it.idle) for it in slices),
        unknown_slices=sum(it.used_core is None for it in slices),
        granted_gpus=round(sum(it.granted_gpus for it in slices), 4),
        idle_gpus=round(sum(it.granted_gpus for it in slices if it.idle), 4),
        granted_core=sum(it.granted_core for it in slices),
        used_core=_known_sum(it.used_core for it in slices),
        granted_memory_bytes=sum(it.granted_memory_bytes for it in slices),
        limit_memory_bytes=_limit_of(slices),
        used_memory_bytes=_known_sum(it.used_memory_bytes for it in slices),
        idle_seconds=min(quiet, default=None) if len(quiet) == len(slices) else None,
        opportunistic_slices=sum(it.opportunistic for it in slices),
        offered_slices=sum(it.offered for it in slices),
        over_core_slices=sum(it.over_core for it in slices),
    )


def _limit_of(slices: Sequence[SliceUse]) -> int | None:
    most = sum(it.limit_memory_bytes or it.granted_memory_bytes for it in slices)
    return most if any(it.limit_memory_bytes for it in slices) else None


def _known_sum(amounts: Iterable[int | None]) -> int | None:
    known = [it for it in amounts if it is not None]
    return sum(known) if known else None
