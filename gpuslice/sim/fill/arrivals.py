"""The order of nodes and pods for one seed, by the protocol of Weng et al. (USENIX ATC 2023)."""

import random
from collections.abc import Iterator

from msgspec.structs import replace

from gpuslice.sim.workload.trace import Trace, TraceNode, TracePod


def shuffled_nodes(trace: Trace, seed: int) -> list[TraceNode]:
    """Ties go to the smallest name, so each seed names the nodes in another order."""
    nodes = random.Random(f"nodes {seed}").sample(list(trace.nodes), len(trace.nodes))
    # A live node keeps its name, by which pods may ask for it.
    return [it if it.live else replace(it, name=f"node-{rank:05}") for rank, it in enumerate(nodes)]


def arrivals(trace: Trace, seed: int) -> Iterator[TracePod]:
    """Every pod once, shuffled, and then draws with replacement for ever."""
    rng = random.Random(f"pods {seed}")
    yield from rng.sample(list(trace.pods), len(trace.pods))
    while True:
        yield rng.choice(trace.pods)
