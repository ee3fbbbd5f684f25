"""One pod against every node: the verdicts of `placement.place`, without a call for each node."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
from cachetools import LRUCache

from gpuslice.domain.allocation import peak_shares
from gpuslice.domain.demand import Demand
from gpuslice.domain.eligibility import closed
from gpuslice.domain.inventory import NOTHING
from gpuslice.domain.placement import SearchBudget, place
from gpuslice.domain.refusal import Cause, Refusal
from gpuslice.domain.request import GpuRequest
from gpuslice.scheduling.packing.greedy import GreedyFit, try_alone
from gpuslice.scheduling.packing.levels import CardPrices, Ints, level_of
from gpuslice.scheduling.packing.recall import Recall
from gpuslice.scheduling.packing.screening import FITS, Screening
from gpuslice.scheduling.packing.table import NodeTable

# A verdict is 0 for a node that fits. Else it is a cause, plus this much for each container up to
# and including the one to blame.
_PER_CONTAINER = 128
# As arrays, one container is tried on this many cards in the time of a search's step.
_CARDS_PER_STEP = 250
_FEWEST_NODES_TRIED = 16
_MANY = 1 << 20

# By the pod's shape: each node's `changed_at` when it was last searched in vain.
FailedSearches = LRUCache[object, Ints]


class Survey:
    """Valid until the table changes."""

    def __init__(
        self,
        table: NodeTable,
        recall: Recall,
        demand: Demand,
        prices: Callable[[], CardPrices],
        failed: FailedSearches,
    ) -> None:
        self.demand = demand
        self._prices = prices
        self.version = table.version
        self._table, self._recall = table, recall
        self.screenings: list[Screening] = []
        self._verdicts = np.zeros(len(table.gate), np.int64)
        self._alone = not demand.containers or (len(demand.containers) == 1 and not demand.scope)
        if demand.containers:
            self._screen()
        if not self._alone:
            shape = demand.containers, demand.cards, demand.scope, len(table.gate)
            self._failed_at = failed.setdefault(shape, np.zeros_like(table.changed_at))
            self._after = table.level.copy()
            self._verdicts[self._verdicts == 0] = Cause.NOT_SEARCHED.value

    @cached_property
    def prices(self) -> CardPrices:
        """Whether one container fits does not depend on them."""
        return self._prices()

    def verdicts(self, columns: Ints, budget: SearchBudget) -> Ints:
        if not self._alone:
            self._search(columns[self._verdicts.take(columns) == Cause.NOT_SEARCHED.value], budget)
        return self._verdicts.take(columns)

    def refusal(self, verdict: int) -> Refusal:
        blamed, cause = divmod(verdict, _PER_CONTAINER)
        return Refusal(Cause(cause), self.demand.containers[blamed - 1] if blamed else None)

    def levels(self, columns: Ints) -> tuple[Ints, Ints]:
        """The levels of the cards that the pod would use on nodes that fit, before and after."""
        if not self.demand.containers:
            no_cards = np.zeros((0, len(columns)), np.int64)
            return no_cards, no_cards
        if self._alone:
            rows, after = try_alone(self._table, columns, self.screenings[0], self.prices)
            return self._table.level[rows, columns], after
        return self._table.level[:, columns], self._after[:, columns]

    def copies(self, columns: Ints) -> Ints:
        """An upper bound, which is exact for one container on one card or on whole ones."""
        table, demand = self._table, self.demand
        verdicts = self._verdicts.take(columns)
        most: Ints = ((verdicts == 0) | (verdicts == Cause.NOT_SEARCHED.value)) * _MANY
        for free, wanted in zip(
            table.host_free, (demand.cpu_millis, demand.ram_bytes), strict=True
        ):
            if wanted:
                most = np.minimum(most, free.take(columns) // wanted)
        kinds, free_shares = table.kind[:, columns], table.free[:, :, columns]
        for screening in self.screenings:
            shares = screening.share_by_kind[:, kinds]
            on_card = np.where(shares > 0, free_shares // np.maximum(shares, 1), _MANY).min(axis=0)
            on_node = (on_card * screening.fits[:, columns]).sum(axis=0)
            most = np.minimum(most, on_node // screening.count)
        return most

    def _screen(self) -> None:
        table, demand = self._table, self.demand
        by_request: dict[GpuRequest, Screening] = {}
        gates = [closed(gate, demand) for gate in table.gates]
        self._verdicts = np.array([cause.value if cause else 0 for cause in gates]).take(table.gate)
        for number, container in enumerate(demand.containers, 1):
            request = container.request
            if request not in by_request:
                by_request[request] = self._recall.screening(request, demand.cards)
                causes = by_request[request].causes.astype(np.int64)
                blamed = (self._verdicts == 0) & (causes != FITS)
                self._verdicts += blamed * (causes + number * _PER_CONTAINER)
            self.screenings.append(by_request[request])

    def _search(self, columns: Ints, budget: SearchBudget) -> None:
        """Fit the containers together: greedily on many nodes, and then node by node."""
        table, demand = self._table, self.demand
        known = self._failed_at.take(columns) == table.changed_at.take(columns)
        self._refuse(columns[known])
        columns = columns[~known]
        if not columns.size or budget.spent:
            return
        cards = len(table.level)
        steps = len(demand.containers) * cards * (cards if demand.scope else 1) / _CARDS_PER_STEP
        # Half of the budget is left for the nodes that the greedy fit fails on.
        columns = columns[
            : int(min(max(budget.steps / 2 / steps, _FEWEST_NODES_TRIED), len(columns)))
        ]
        budget.steps -= steps * len(columns)
        placed, self._after[:, columns] = self._greedy(columns).run()
        self._verdicts[columns[placed]] = 0
        if placed.all():
            return
        columns = columns[~placed]
        possible = self._greedy(columns).may_fit()
        self._refuse(columns[~possible])
        for column in columns[possible].tolist():
            self._backtrack(column, budget)
            if budget.spent:
                break

    def _backtrack(self, column: int, budget: SearchBudget) -> None:
        node = self._table.nodes[self._table.columns.names[column]]
        placement = place(node, self.demand, self.prices, budget)
        if isinstance(placement, Refusal):
            self._refuse(np.array([column]))
            return
        self._verdicts[column] = 0
        taken = peak_shares(placement)
        self._after[: len(node.gpus), column] = [
            level_of(gpu, node.free(card) - taken.get(gpu.uuid, NOTHING))
            for card, gpu in enumerate(node.gpus)
        ]

    def _refuse(self, columns: Ints) -> None:
        cause = Cause.TOPOLOGY if self.demand.scope else Cause.CONTAINERS_TOGETHER
        self._verdicts[columns] = cause.value
        self._failed_at[columns] = self._table.changed_at[columns]

    def _greedy(self, columns: Ints) -> GreedyFit:
        return GreedyFit(self._table, columns, self.demand, self.screenings, self.prices)
