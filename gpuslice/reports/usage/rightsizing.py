"""A smaller request for each workload that seldom needed its own, and the cards that frees.

Its memory covers the usual use, and a limit the peak.
"""

from collections.abc import Iterable, Mapping, Sequence
from math import ceil

import numpy as np

from gpuslice.domain.demand import Role
from gpuslice.domain.duration import HOUR
from gpuslice.domain.holding import gpus_in
from gpuslice.domain.inventory import NOTHING, Share
from gpuslice.domain.quantity import GI
from gpuslice.reports.base import Report
from gpuslice.reports.usage.tallies import SliceInfo
from gpuslice.reports.usage.tenures import Tenure

HEADROOM_PERCENT = 20
CORE_STEP = 5
LEAST_MEASURED_SECONDS = HOUR
# Less than this much of a card is not worth a rollout.
LEAST_SAVING = 0.05

_Key = tuple[str, str, str, str]


class Suggestion(Report, kw_only=True):
    """The amounts are of each of the container's cards."""

    namespace: str
    workload: str
    container: str
    model: str
    # At the end of the period.
    running_slices: int
    measured_hours: float
    granted_core: int
    peak_core: int
    suggested_core: int
    granted_memory_bytes: int
    peak_memory_bytes: int
    usual_memory_bytes: int
    suggested_memory_bytes: int
    # None if the request covers the peak.
    suggested_limit_bytes: int | None
    # What the period would have been granted less.
    saved_gpu_hours: float
    saved_cost: float | None


def suggestions_of(
    tenures: Iterable[Tenure], running_after: float, prices: Mapping[str, float]
) -> tuple[list[Suggestion], list[str]]:
    """Also the workloads that get none only because their peaks may leave memory out."""
    groups: dict[_Key, list[Tenure]] = {}
    for it in tenures:
        groups.setdefault(_key(it.info), []).append(it)
    found, doubted = [], set()
    for group in groups.values():
        if suggestion := _suggestion(group, running_after, prices):
            if _is_all_traced(group):
                found.append(suggestion)
            else:
                doubted.add(f"{suggestion.namespace}/{suggestion.workload}")
    return sorted(found, key=lambda it: (-it.saved_gpu_hours, _key(it))), sorted(doubted)


def _is_all_traced(group: Sequence[Tenure]) -> bool:
    shown = sum(it.measured_seconds for it in group if it.peak_untraced_bytes == 0)
    return shown >= LEAST_MEASURED_SECONDS and not any(it.peak_untraced_bytes for it in group)


def _key(it: SliceInfo | Suggestion) -> _Key:
    return it.namespace, it.workload, it.container, it.model


def _grant(info: SliceInfo) -> Share:
    return Share(info.core, info.bytes)


def _is_alone(info: SliceInfo) -> bool:
    """Whether it keeps its card to itself at any size."""
    return not info.card_bytes or info.gpus > gpus_in(_grant(info), info.card_bytes) + 1e-4


def _suggestion(
    group: Sequence[Tenure], running_after: float, prices: Mapping[str, float]
) -> Suggestion | None:
    now = max(group, key=lambda it: (it.end >= running_after, it.info.start)).info
    measured = sum(it.measured_seconds for it in group)
    core = ceil(round(max(it.peak_core for it in group), 3))
    size = max(it.peak_memory_bytes for it in group)
    usual = ceil(max(it.usual_memory_bytes or it.peak_memory_bytes for it in group))
    if measured < LEAST_MEASURED_SECONDS or usual > now.bytes or _is_alone(now):
        return None
    enough = Share(_with_headroom(core, CORE_STEP), _with_headroom(usual, GI)).least(_grant(now))
    gpus = gpus_in(enough, now.card_bytes)
    if round(gpus_in(_grant(now), now.card_bytes) - gpus, 6) < LEAST_SAVING:
        return None
    saved = sum(max(0, it.info.gpus - gpus) * it.seconds for it in group) / HOUR
    # Where the card's price was shared, the smaller request may cost no less.
    unbilled = sum(max(0, it.billed_gpus - gpus) * it.seconds for it in group) / HOUR
    limit = min(_with_headroom(size, GI), now.card_bytes if size > now.bytes else now.bytes)
    return Suggestion(
        namespace=now.namespace,
        workload=now.workload,
        container=now.container,
        model=now.model,
        running_slices=sum(it.end >= running_after for it in group),
        measured_hours=round(measured / HOUR, 4),
        granted_core=now.core,
        peak_core=core,
        suggested_core=enough.core,
        granted_memory_bytes=now.bytes,
        peak_memory_bytes=size,
        suggested_memory_bytes=enough.memory_bytes,
        usual_memory_bytes=usual,
        suggested_limit_bytes=limit if limit > enough.memory_bytes else None,
        saved_gpu_hours=round(saved, 4),
        saved_cost=round(unbilled * prices[now.model], 2) if prices else None,
    )


def _with_headroom(peak: int, step: int) -> int:
    return max(1, -(-peak * (100 + HEADROOM_PERCENT) // (100 * step))) * step


def cards_freed(running: Iterable[SliceInfo], suggestions: Iterable[Suggestion]) -> dict[str, int]:
    """By model, how many fewer cards these slices need, packed afresh at both sizes."""
    smaller = {_key(it): Share(it.suggested_core, it.suggested_memory_bytes) for it in suggestions}
    kinds: dict[tuple[str, int], list[SliceInfo]] = {}
    for info in running:
        if not _is_alone(info):
            kinds.setdefault((info.model, info.card_bytes), []).append(info)
    freed: dict[str, int] = {}
    for (model, size), infos in sorted(kinds.items()):
        before, after = (_cards_for(_footprints(infos, it), size) for it in ({}, smaller))
        if before > after:
            freed[model] = freed.get(model, 0) + before - after
    return freed


def _footprints(infos: Iterable[SliceInfo], smaller: Mapping[_Key, Share]) -> list[Share]:
    """What each pod takes of each card."""
    lasting: dict[tuple[str, str], Share] = {}
    passing: dict[tuple[str, str], Share] = {}
    for info in infos:
        place = info.pod_uid, info.uuid
        share = _grant(info).least(smaller.get(_key(info), _grant(info)))
        if info.role == Role.INIT:
            passing[place] = passing.get(place, NOTHING).peak(share)
        else:
            lasting[place] = lasting.get(place, NOTHING) + share
    return [lasting.get(it, NOTHING).peak(passing.get(it, NOTHING)) for it in lasting | passing]


def _cards_for(shares: Sequence[Share], card_bytes: int) -> int:
    """First fit, the largest first."""
    core, memory = np.full(len(shares), 100), np.full(len(shares), card_bytes)
    used = 0
    for it in sorted(shares, key=lambda it: (-gpus_in(it, card_bytes), it.core, it.memory_bytes)):
        fits = np.flatnonzero((core[:used] >= it.core) & (memory[:used] >= it.memory_bytes))
        card = int(fits[0]) if fits.size else used
        core[card] -= it.core
        memory[card] -= it.memory_bytes
        used = max(used, card + 1)
    return used
