"""The checks that `placement.place` makes of one container, on every card at once."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from gpuslice.domain.demand import CardFilter
from gpuslice.domain.eligibility import share_on, too_small, unsuitable
from gpuslice.domain.inventory import NOTHING
from gpuslice.domain.refusal import Cause
from gpuslice.domain.request import GpuRequest
from gpuslice.scheduling.packing.levels import Ints, Mask
from gpuslice.scheduling.packing.table import NodeTable

# Causes are numbered in the order of their checks, so the smallest that applies is the one to
# report, and a card that passes them all has the largest number.
FITS = 127
Causes = NDArray[np.int8]


@dataclass(frozen=True, slots=True)
class Screening:
    """One request against every card."""

    count: int
    # For each kind of card: the compute, memory and slots that it takes, and the obstacle if that
    # is within the card's capacity, and if it is not.
    by_kind: Ints
    # The cards that the pod rules out by UUID or label.
    refused: Mask
    fits: Mask
    # For each node, the cause that leaves it too few cards, or `FITS`.
    causes: Causes

    @property
    def share_by_kind(self) -> Ints:
        return self.by_kind[:3]


def screen(table: NodeTable, request: GpuRequest, cards: CardFilter) -> Screening:
    kinds, refused = _by_kind(table, request, cards), _refused_cards(table, cards)
    obstacles = _obstacles(table, kinds, refused, slice(None))
    causes = _nth_best(obstacles, request.count)
    return Screening(request.count, kinds, refused, obstacles == FITS, causes)


def rescreen(table: NodeTable, screening: Screening, columns: Ints) -> None:
    """For nodes on which only what pods use has changed."""
    obstacles = _obstacles(table, screening.by_kind, screening.refused, columns)
    screening.fits[:, columns] = obstacles == FITS
    screening.causes[columns] = _nth_best(obstacles, screening.count)


def _by_kind(table: NodeTable, request: GpuRequest, cards: CardFilter) -> Ints:
    by_kind = [(0, 0, 0, Cause.TOO_FEW_GPUS.value, Cause.TOO_FEW_GPUS.value)]
    for gpu in filter(None, table.kinds):
        share = share_on(gpu, request)
        cause = unsuitable(gpu) if share is not None else too_small(gpu)
        if not cards.accepts_kind(gpu):
            cause = Cause.FILTERED_OUT
        share = share or NOTHING
        if_fitting = cause.value if cause else FITS
        if_small = min(if_fitting, too_small(gpu).value)
        by_kind.append((share.core, share.memory_bytes, share.slots, if_fitting, if_small))
    return np.array(by_kind).T


def _obstacles(table: NodeTable, kinds: Ints, refused: Mask, columns: Ints | slice) -> Causes:
    kind, free, capacity = (it[..., columns] for it in (table.kind, table.free, table.capacity))
    obstacles: Causes = kinds[3].astype(np.int8).take(kind)
    core, memory, slots = (of_cards(kind, amounts) for amounts in kinds[:3])
    for cause, applies in (
        (Cause.MEMORY, memory > table.ungranted_memory[:, columns]),
        (Cause.UNMANAGED, memory > free[1]),
        (Cause.CORE, core > free[0]),
        (Cause.SLOTS, slots > free[2]),
    ):
        obstacles = np.minimum(obstacles, _where(applies, cause))
    small = (core > capacity[0]) | (memory > capacity[1])
    if small.any():
        obstacles = np.where(small, kinds[4].astype(np.int8).take(kind), obstacles)
    if refused.size:
        obstacles = np.minimum(obstacles, _where(refused[:, columns], Cause.FILTERED_OUT))
    return obstacles


def _refused_cards(table: NodeTable, cards: CardFilter) -> Mask:
    """Empty for a pod that names no UUID and has no selector."""
    if not (cards.include_uuids or cards.exclude_uuids or cards.selector):
        return np.zeros(0, np.bool_)
    refused = np.full(table.kind.shape, bool(cards.include_uuids))
    for uuids, verdict in ((cards.include_uuids, False), (cards.exclude_uuids, True)):
        for card, column in table.find(uuids):
            refused[card, column] = verdict
    for gpu, (rows, columns) in table.by_labels() if cards.selector else ():
        refused[rows, columns] |= not cards.accepts_labels(gpu)
    return refused


def of_cards(kind: Ints, by_kind: Ints) -> Ints:
    """Each card's value, or just one where all kinds agree."""
    if len(set(by_kind[1:].tolist())) == 1:
        return by_kind[1:2]
    return by_kind.take(kind)


def _where(applies: Mask, cause: Cause) -> Causes:
    # Several times quicker than np.where, which branches on each card.
    return np.int8(FITS) - applies.view(np.int8) * np.int8(FITS - cause.value)


def _nth_best(obstacles: Causes, count: int) -> Causes:
    if count > len(obstacles):
        return np.full(obstacles.shape[1], Cause.TOO_FEW_GPUS.value, np.int8)
    best: Causes = obstacles.max(axis=0) if count == 1 else np.sort(obstacles, axis=0)[-count]
    return best
