"""How well connected a multi-GPU container would be on each node."""

import numpy as np

from gpuslice.domain.demand import Scope
from gpuslice.scheduling.packing.levels import Floats, Ints
from gpuslice.scheduling.packing.screening import Screening
from gpuslice.scheduling.packing.table import NodeTable

# The cost of each step down from NVLink to PCIe switch, NUMA node and none. It is small, or
# two-GPU pods would break up every well-connected node that an eight-GPU pod needs.
STEP_COST = 0.05


def connectivity_costs(table: NodeTable, columns: Ints, screening: Screening) -> Floats:
    fits = screening.fits.take(columns, axis=1)
    costs = np.full(len(columns), 3 * STEP_COST)
    tiers = table.group[Scope.NUMA], table.group[Scope.PCIE], table.island
    for step, groups in zip((2, 1, 0), tiers, strict=True):
        members = groups.take(columns, axis=1) * len(columns) + np.arange(len(columns))
        sizes = np.bincount(members[fits], minlength=fits.size).reshape(fits.shape)
        costs[sizes.max(axis=0) >= screening.count] = step * STEP_COST
    return costs
