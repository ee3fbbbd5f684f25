"""A made-up cluster and workload, for trying the simulator without files."""

import random

from gpuslice.domain.quantity import GI
from gpuslice.sim.workload.trace import Trace, TraceNode, TracePod

# How many nodes, their model, GPUs, cores and GiB of RAM.
_NODES = (
    (60, "A100", 8, 96, 768),
    (20, "H100", 8, 192, 1536),
    (60, "L4", 4, 48, 192),
    (60, "T4", 2, 32, 128),
)
# Weight, GPUs, percent of compute and of memory, choices of cores, GiB of RAM, and models.
_PODS = (
    (10, 0, 0, 0, (2, 8, 16), 16, ()),
    (12, 1, 10, 25, (1, 2), 8, ()),  # Notebooks.
    (14, 1, 25, 60, (2, 4), 16, ()),  # Language models, which need memory.
    (12, 1, 55, 20, (4, 8), 16, ()),  # Vision models, which need compute.
    (8, 1, 30, 30, (2, 6), 12, ("T4", "L4")),
    (8, 1, 70, 75, (6, 12), 32, ()),
    (26, 1, 100, 100, (6, 10, 16), 48, ()),
    (4, 1, 100, 100, (12,), 96, ("H100",)),
    (3, 2, 100, 100, (16, 24), 96, ()),
    (2, 4, 100, 100, (40,), 160, ()),
    (1, 8, 100, 100, (88,), 640, ()),
)


def synthetic_trace() -> Trace:
    rng = random.Random(0)
    nodes = [
        TraceNode(
            name=f"{model}-{at}",
            model=model,
            gpus=gpus,
            cpu_millis=cores * 1000,
            ram_bytes=gib * GI,
        )
        for count, model, gpus, cores, gib in _NODES
        for at in range(count)
    ]
    drawn = rng.choices(_PODS, [kind[0] for kind in _PODS], k=1_500)
    pods = [
        TracePod(
            gpus=gpus,
            core=core,
            memory=memory,
            cpu_millis=rng.choice(cores) * 1000,
            ram_bytes=gib * GI,
            models=frozenset(models),
        )
        for _, gpus, core, memory, cores, gib, models in drawn
    ]
    return Trace(nodes, pods)
