"""Made-up clusters, each unlike the public traces in one way."""

from collections.abc import Sequence

from gpuslice.domain.quantity import GI
from gpuslice.sim.workload.trace import Trace, TraceNode, TracePod

# For each card. A pod asks for less, so that cards run out before CPU and RAM do.
_NODE_CORES, _NODE_GIB = 12, 96
_POD_CORES, _POD_GIB = 8, 48

# How many nodes have so many cards, and how many pods ask for so many percent of a card.
_CLUSTERS: dict[str, tuple[dict[int, int], dict[int, int]]] = {
    "shares-on-4": ({4: 48}, {10: 3, 25: 5, 30: 3, 50: 4, 70: 2, 100: 2, 200: 1}),
    "eight-nodes": ({8: 8}, {25: 10, 50: 10, 100: 20, 200: 5, 400: 3, 800: 1}),
    "1-2-4-on-8": ({8: 32}, {100: 5, 200: 3, 400: 2}),
    "whole-on-4": ({4: 48}, {100: 6, 200: 2, 400: 1}),
    "whole-on-mixed": ({2: 16, 4: 16, 8: 16}, {100: 12, 200: 4, 400: 2, 800: 1}),
    "whole-on-8": ({8: 32}, {100: 12, 200: 4, 400: 2, 800: 1}),
    "whole-nodes": ({8: 48}, {100: 2, 200: 1, 400: 1, 800: 6}),
    # The default policy loses this one. It runs only when it is named.
    "1-3-on-8": ({8: 48}, {100: 1, 300: 1}),
}
MADE_UP = tuple(_CLUSTERS)


def made_up_trace(name: str) -> Trace:
    nodes, pods = _CLUSTERS[name]
    return Trace(_nodes(nodes), [_pod(size) for size, count in pods.items() for _ in range(count)])


def _nodes(counts: dict[int, int]) -> Sequence[TraceNode]:
    return [
        TraceNode(
            name=f"node-{cards}-{at}",
            gpus=cards,
            cpu_millis=1_000 * _NODE_CORES * cards,
            ram_bytes=_NODE_GIB * GI * cards,
        )
        for cards, count in counts.items()
        for at in range(count)
    ]


def _pod(percent: int) -> TracePod:
    return TracePod(
        gpus=max(percent // 100, 1),
        core=min(percent, 100),
        memory=min(percent, 100),
        cpu_millis=10 * _POD_CORES * percent,
        ram_bytes=_POD_GIB * GI * percent // 100,
    )
