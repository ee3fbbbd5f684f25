"""The nodes and pods of a run. They depend on the seed alone, and never on a scheduler."""

import random
from collections.abc import Iterator
from itertools import count, cycle, islice
from typing import NamedTuple

from msgspec.structs import replace

from gpuslice.domain.quantity import GI
from gpuslice.sim.fill.arrivals import arrivals, shuffled_nodes
from gpuslice.sim.workload.trace import Trace, TraceNode, TracePod

# In percent of the cluster. KAI decides once a second, so pods cannot arrive one by one.
ROUND_PERCENT = 5


class Round(NamedTuple):
    leaving: list[str]
    arriving: dict[str, TracePod]


def resized(trace: Trace, nodes: int, seed: int) -> Trace:
    """A random part of the trace's nodes, or all of them several times over."""
    drawn = islice(cycle(shuffled_nodes(trace, seed)), nodes)
    return Trace([replace(it, name=f"node-{at:05}") for at, it in enumerate(drawn)], trace.pods)


def nodes_of_eight(nodes: int) -> list[TraceNode]:
    node = TraceNode(name="", model="A100", gpus=8, cpu_millis=96_000, ram_bytes=768 * GI)
    return [replace(node, name=f"node-{at:05}") for at in range(nodes)]


def pod_of(gpus: int = 1, percent: int = 100) -> TracePod:
    return TracePod(gpus=gpus, core=percent, memory=percent, cpu_millis=1_000, ram_bytes=4 * GI)


def named_arrivals(trace: Trace, seed: int) -> Iterator[tuple[str, TracePod]]:
    return zip((f"pod-{at:06}" for at in count()), arrivals(trace, seed), strict=False)


def rounds(trace: Trace, seed: int, turnovers: float) -> tuple[list[Round], list[Round]]:
    """Those that bring the load to 100%, and those in which random pods make way for new ones.

    As in the simulator, a refused pod counts as load until it is drawn to leave.
    """
    stream, rng = named_arrivals(trace, seed), random.Random(f"departures {seed}")
    full, step = 100 * trace.gpus, ROUND_PERCENT * trace.gpus
    present: dict[str, TracePod] = {}
    filling, turning, load = [Round([], {})], [], 0.0
    for name, pod in stream:
        if load + pod.volume > full:
            break
        if load >= step * len(filling):
            filling.append(Round([], {}))
        present[name] = filling[-1].arriving[name] = pod
        load += pod.volume
    for _ in range(round(turnovers * 100 / ROUND_PERCENT)):
        leaving, arriving, arrived = [], dict[str, TracePod](), 0.0
        while arrived < step:
            name, pod = next(stream)
            while present and load + pod.volume > full:
                gone = rng.choice(list(present))
                load -= present.pop(gone).volume
                if arriving.pop(gone, None) is None:
                    leaving.append(gone)
            present[name] = arriving[name] = pod
            load, arrived = load + pod.volume, arrived + pod.volume
        turning.append(Round(leaving, arriving))
    return filling, turning
