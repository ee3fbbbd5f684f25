"""One verdict for every scheduler, from what each pod asked for and the cards that it got."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from gpuslice.sim.workload.trace import TraceNode, TracePod


class Bound(NamedTuple):
    asked: TracePod
    node: str
    # As the scheduler's own record names them. A name need only be unique on its node.
    cards: Sequence[str]


class Verdict(NamedTuple):
    allocated_percent: float
    oversold_cards: int
    # Bound with more or fewer cards than they asked for. They count as not allocated.
    misrecorded_pods: int


def judge(nodes: Sequence[TraceNode], pods: Iterable[Bound]) -> Verdict:
    cores: defaultdict[str, Counter[str]] = defaultdict(Counter)
    memory: defaultdict[str, Counter[str]] = defaultdict(Counter)
    volume, misrecorded = 0.0, 0
    for asked, node, cards in pods:
        if len(set(cards)) == len(cards) == asked.gpus:
            volume += asked.volume
        else:
            misrecorded += 1
        for card in cards:
            cores[node][card] += asked.core
            memory[node][card] += asked.memory
    present = Counter({node.name: node.gpus for node in nodes})
    oversold = sum(
        sum(max(cards[card], memory[node][card]) > 100 for card in cards)
        + max(0, len(cards) - present[node])
        for node, cards in cores.items()
    )
    return Verdict(volume / present.total(), oversold, misrecorded)
