"""One pod against every node: the verdicts of `placement.place`, without a call for each node."""

import numpy as np

from gpuslice.domain.allocation import peak_shares
from gpuslice.domain.demand import Demand
from gpuslice.domain.inventory import NOTHING
from gpuslice.domain.placement import closed, place
from gpuslice.domain.refusal import Cause, Refusal
from gpuslice.domain.request import GpuRequest
from gpuslice.scheduling.packing.greedy import GreedyFit, Outcome, try_alone
from gpuslice.scheduling.packing.levels import CardPrices, Ints, level_of
from gpuslice.scheduling.packing.screening import FITS, Screening, refused_by_uuid, screen
from gpuslice.scheduling.packing.table import NodeTable

# A verdict is 0 for a node that fits. Else it is a cause, plus this much for each container up to
# and including the one to blame.
_PER_CONTAINER = 128


class Survey:
    """Valid until the table changes."""

    def __init__(self, table: NodeTable, demand: Demand, prices: CardPrices) -> None:
        self.demand = demand
        self.prices = prices
        self.version = table.version
        self._table = table
        self.screenings: list[Screening] = []
        self._tried: tuple[Ints, Outcome] | None = None
        self.verdicts = np.zeros(len(table.gate), np.int64)
        if demand.containers:
            self._screen()
            if demand.scope or len(demand.containers) > 1:
                self._try_together()

    def refusal(self, verdict: int) -> Refusal:
        blamed, cause = divmod(verdict, _PER_CONTAINER)
        return Refusal(Cause(cause), self.demand.containers[blamed - 1] if blamed else None)

    def levels(self, columns: Ints) -> tuple[Ints, Ints]:
        """The levels of the cards that the pod would use on nodes that fit, before and after."""
        if not self.demand.containers:
            no_cards = np.zeros((0, len(columns)), np.int64)
            return no_cards, no_cards
        if self._tried is None:
            outcome = try_alone(self._table, columns, self.screenings[0], self.prices)
            return outcome.before, outcome.after
        tried, outcome = self._tried
        places = tried.searchsorted(columns)
        return outcome.before[:, places], outcome.after[:, places]

    def _screen(self) -> None:
        table, demand = self._table, self.demand
        refused = refused_by_uuid(table, demand.cards)
        by_request: dict[GpuRequest, Screening] = {}
        gates = [closed(gate, demand) for gate in table.gates]
        self.verdicts = np.array([cause.value if cause else 0 for cause in gates]).take(table.gate)
        for number, container in enumerate(demand.containers, 1):
            request = container.request
            if request not in by_request:
                by_request[request] = screen(table, request, demand.cards, refused)
                causes = by_request[request].causes.astype(np.int64)
                blamed = (self.verdicts == 0) & (causes != FITS)
                self.verdicts += blamed * (causes + number * _PER_CONTAINER)
            self.screenings.append(by_request[request])

    def _try_together(self) -> None:
        columns = np.flatnonzero(self.verdicts == 0)
        outcome = self._greedy(columns).run()
        self._tried = columns, outcome
        failed = np.flatnonzero(~outcome.placed)
        cause = Cause.TOPOLOGY if self.demand.scope else Cause.CONTAINERS_TOGETHER
        self.verdicts[columns[failed]] = cause.value
        if not failed.size:
            return
        for index in failed[self._greedy(columns[failed]).may_fit()].tolist():
            node = self._table.nodes[self._table.columns.names[columns[index]]]
            placement = place(node, self.demand, self.prices)
            if not isinstance(placement, Refusal):
                self.verdicts[columns[index]] = 0
                taken = peak_shares(placement)
                outcome.after[: len(node.gpus), index] = [
                    level_of(gpu, node.free(card) - taken.get(gpu.uuid, NOTHING))
                    for card, gpu in enumerate(node.gpus)
                ]

    def _greedy(self, columns: Ints) -> GreedyFit:
        return GreedyFit(self._table, columns, self.demand, self.screenings, self.prices)
