"""Best-fit and Fragmentation Gradient Descent as Weng et al. define them (USENIX ATC 2023).

Both keep the placer's filter and replace its choice of node and card.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from cachetools import LRUCache

from gpuslice.domain.demand import Demand, Policy
from gpuslice.domain.inventory import Gpu, Share
from gpuslice.domain.placement import Placement, SearchBudget, place
from gpuslice.domain.refusal import Refusal
from gpuslice.scheduling.packing.levels import PART_LEFT, SIDE, Floats, Ints
from gpuslice.scheduling.packing.survey import Survey
from gpuslice.scheduling.placer import Placer
from gpuslice.sim.workload.trace import TracePod

TYPICAL_COVERAGE = 0.95
# Bounds the time that a trace of all-different pods takes.
_MAX_TYPICAL = 256
_NODES_AT_ONCE = 64


class BestFit(Placer):
    """The node with the least CPU and GPU left, and its fullest card."""

    def __init__(self) -> None:
        super().__init__(Policy.BINPACK, Policy.BINPACK)

    def _node_costs(self, survey: Survey, columns: Ints) -> Floats:
        table, demand = self._table, survey.demand
        size = table.host_size[0]
        cpu = np.minimum(table.host_free[0], size)[columns] - demand.cpu_millis
        count, core, memory = _shares(demand)
        gpus = PART_LEFT.take(table.level).sum(axis=0)[columns] - count * (core + memory) / 200
        left = cpu.clip(0) / max(size.max(), 1) + gpus / table.serving_cards.max()
        costs: Floats = -np.floor(100 * (1 - left / 2) + 1e-9)
        return costs


class Fgd(Placer):
    """The node and card that least increase the idle GPU which a typical pod cannot use.

    Unlike our policy, it is told the whole workload in advance.
    """

    def __init__(self, workload: Sequence[TracePod]) -> None:
        super().__init__(Policy.BINPACK, Policy.BINPACK)
        groups = Counter(
            (pod.cpu_millis, pod.gpus, pod.core, pod.memory, pod.models) for pod in workload
        )
        typical, covered = [], 0
        for group, pods in groups.most_common(_MAX_TYPICAL):
            typical.append(group)
            covered += pods
            if covered >= TYPICAL_COVERAGE * len(workload):
                break
        # A pod without GPUs can use none, which a weight of zero says here.
        self._weights = np.array([groups[each] * bool(each[1]) / covered for each in typical])
        self._cpu, self._count = np.array([each[:2] for each in typical]).T
        shares, self._share = np.unique(
            [each[2:4] for each in typical], axis=0, return_inverse=True
        )
        # For each level of a card and each typical share: whether it fits, and what it can use.
        memory, core = np.divmod(np.arange(len(PART_LEFT))[:, None], SIDE)
        self._fits = (core >= shares[:, 0]) & (memory >= shares[:, 1])
        self._usable = self._fits * PART_LEFT[:, None]
        self._models = [each[4] for each in typical]
        self._scores: LRUCache[tuple[int, ...], tuple[int, Floats]] = LRUCache(1024)

    def place(
        self, demand: Demand, name: str, budget: SearchBudget | None = None
    ) -> Placement | Refusal:
        node = self.node(name)
        if not demand.containers or not node.gpus:
            return super().place(demand, name, budget)
        scores = self._card_scores(demand, self._table.columns([name]))[0]
        by_uuid = {
            gpu.uuid: -float(scores[card % len(scores)]) for card, gpu in enumerate(node.gpus)
        }

        def card_cost(gpu: Gpu, free: Share, share: Share) -> float:
            return by_uuid[gpu.uuid]

        return place(node, demand, card_cost, budget)

    def _node_costs(self, survey: Survey, columns: Ints) -> Floats:
        table, demand = self._table, survey.demand
        # A node's score stands until the node changes.
        shape = (demand.cpu_millis, *_shares(demand))
        version, scores = self._scores.get(shape) or (0, np.zeros(len(table.gate)))
        changed = np.flatnonzero(table.changed_at > version)
        for start in range(0, len(changed), _NODES_AT_ONCE):
            some = changed[start : start + _NODES_AT_ONCE]
            scores[some] = self._card_scores(demand, some).max(axis=1)
        self._scores[shape] = table.version, scores
        return -scores[columns]

    def _card_scores(self, demand: Demand, columns: Ints) -> Floats:
        """By node and card. A pod that is not on one shared card has one score for the node."""
        table = self._table
        count, core, memory = _shares(demand)
        level = table.level[:, columns].T
        fits = (level % SIDE >= core) & (level // SIDE >= memory)
        after = np.where(fits, level - memory * SIDE - core, level)
        fitting, usable = self._fits[level].sum(axis=1), self._usable[level].sum(axis=1)
        more_fitting = self._fits[after].astype(np.int64) - self._fits[level]
        more_usable = self._usable[after] - self._usable[level]
        if count != 1:
            taken = (fits & (fits.cumsum(axis=1) <= count))[:, :, None]
            more_fitting = (more_fitting * taken).sum(axis=1, keepdims=True)
            more_usable = (more_usable * taken).sum(axis=1, keepdims=True)

        cpu = table.host_free[0, columns, None, None]
        accepted = [
            [not each or (gpu is not None and gpu.model in each) for each in self._models]
            for gpu in table.kinds
        ]
        weights = (self._weights * accepted)[table.kind[0, columns], None]
        fitting, usable = fitting[:, None], usable[:, None]
        before = self._in_reach(weights, cpu, fitting, usable)
        later = self._in_reach(
            weights, cpu - demand.cpu_millis, fitting + more_fitting, usable + more_usable
        )
        # A node's fragment is its idle GPU less what is in reach.
        less_fragment = count * (core + memory) / 200 - before + later
        scores: Floats = np.floor(100 / (1 + np.exp(-less_fragment)) + 1e-9)
        return np.where(fits, scores, -1.0) if count == 1 else scores

    def _in_reach(self, weights: Floats, cpu: Ints, fitting: Ints, usable: Floats) -> Floats:
        runs = (cpu >= self._cpu) & (fitting[..., self._share] >= self._count)
        expected: Floats = (weights * runs * usable[..., self._share]).sum(axis=-1)
        return expected


def _shares(demand: Demand) -> tuple[int, int, int]:
    """A trace's pod has at most one container, whose memory is a ratio."""
    if not demand.containers:
        return 0, 0, 0
    request = demand.containers[0].request
    return request.count, request.core, request.memory_ratio
