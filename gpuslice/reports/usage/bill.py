"""Whom a slice is billed to, and for how much of its card.

Slices of opposite shapes can count as more than one GPU on one card. While they do, they share
that card's price in proportion.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from math import floor

from gpuslice.domain.holding import NO_TEAM
from gpuslice.reports.usage.tallies import SliceInfo
from gpuslice.reports.usage.tenures import Tenure

NOT_RECORDED = "(not recorded)"


def team_of(info: SliceInfo) -> str:
    return _payer(info.charged_team, info.namespace)


def department_of(info: SliceInfo) -> str:
    return _payer(info.charged_department or info.charged_team, info.namespace)


def _payer(charged: str, namespace: str) -> str:
    """No quota's name has a space, so a namespace is never taken for a team."""
    if charged and charged != NO_TEAM:
        return charged
    return f"{namespace} {charged or NOT_RECORDED}"


def with_discounts(tenures: Sequence[Tenure]) -> list[Tenure]:
    """Give it every tenure, since each depends on its neighbours."""
    by_card = defaultdict[tuple[str, str], list[Tenure]](list)
    for it in tenures:
        by_card[it.info.node, it.info.uuid].append(it)
    return [it for card in by_card.values() for it in _on_one_card(card)]


def _on_one_card(tenures: Sequence[Tenure]) -> Iterator[Tenure]:
    changes = defaultdict[float, float](float)
    for it in tenures:
        changes[it.start] += it.info.gpus
        changes[it.end] -= it.info.gpus
    # By time: for how many seconds so far a slice that was always there would not have paid.
    waived, held = {min(changes): 0.0}, 0.0
    for before, after in pairwise(sorted(changes)):
        held += changes[before]
        waived[after] = waived[before] + (after - before) * (1 - 1 / max(held, 1))
    for it in tenures:
        yield replace(it, discount=(waived[it.end] - waived[it.start]) / it.seconds)


def rounded_to_add_up(amounts: Sequence[float], digits: int) -> list[float]:
    """Each goes up or down to its next step, and together they come to their rounded sum."""
    scale: int = 10**digits
    exact = [it * scale for it in amounts]
    steps = [floor(it) for it in exact]
    nearest_first = sorted(range(len(steps)), key=lambda at: steps[at] - exact[at])
    for at in nearest_first[: round(sum(exact)) - sum(steps)]:
        steps[at] += 1
    return [it / scale for it in steps]
