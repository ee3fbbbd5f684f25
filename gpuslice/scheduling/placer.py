"""Which nodes a demand fits, and which of them packs it best."""

from collections.abc import Collection, Sequence
from copy import copy
from functools import partial
from itertools import compress
from typing import NamedTuple, Self

import numpy as np
from cachetools import LRUCache

from gpuslice.domain.demand import Demand, Policy
from gpuslice.domain.inventory import Gpu, Share
from gpuslice.domain.node_state import NodeState
from gpuslice.domain.placement import CardCost, Placement, SearchBudget, place
from gpuslice.domain.refusal import Refusal
from gpuslice.scheduling.packing import bursts
from gpuslice.scheduling.packing.connectivity import connectivity_costs
from gpuslice.scheduling.packing.greedy import try_alone
from gpuslice.scheduling.packing.levels import (
    PART_LEFT,
    ROOMIEST,
    TIGHTEST,
    CardPrices,
    Floats,
    Ints,
)
from gpuslice.scheduling.packing.recall import Recall
from gpuslice.scheduling.packing.replicas import has_replicas
from gpuslice.scheduling.packing.survey import FailedSearches, Survey
from gpuslice.scheduling.packing.table import NodeTable
from gpuslice.scheduling.packing.tight import Tight
from gpuslice.scheduling.packing.totals import ClusterTotals, totals_of

MAX_SCORE = 10
# Costs closer than this are equal, so that rounding errors do not decide.
_SAME_COST = 1e-9
_SHAPES_REMEMBERED = 64


class _Listed(NamedTuple):
    names: Collection[str]
    layout: int
    columns: Ints


class Placer:
    def __init__(
        self, node_policy: Policy = Policy.TIGHT, card_policy: Policy = Policy.TIGHT
    ) -> None:
        self._node_policy = node_policy
        self._card_policy = card_policy
        self._table = NodeTable()
        self._tight = Tight(self._table)
        self._recall = Recall(self._table)
        self._last_survey: Survey | None = None
        # The nodes of our last answer, and those that `hosting` was last asked about.
        self._last_listed: _Listed | None = None
        self._last_hosts: _Listed | None = None
        self._failed_searches: FailedSearches = LRUCache(_SHAPES_REMEMBERED)

    def fork(self) -> Self:
        other = copy(self)
        other._table = self._table.fork()
        other._tight = self._tight.fork(other._table)
        other._recall = Recall(other._table)
        other._last_survey = other._last_listed = other._last_hosts = None
        other._failed_searches = LRUCache(_SHAPES_REMEMBERED)
        return other

    def update(self, node: NodeState) -> None:
        self._table.update(node)

    def remove(self, name: str) -> None:
        self._table.remove(name)

    def node(self, name: str) -> NodeState:
        return self._table.nodes.get(name) or NodeState(name=name)

    def kinds(self) -> Sequence[Gpu]:
        """One card of each model and size that is in service."""
        return self._table.serving_kinds

    def charged_kinds(self) -> Sequence[Gpu]:
        """With those that are time-sliced or partitioned."""
        return self._table.charged_kinds

    def warm_up(self) -> None:
        """Build now what the first decision would have to."""
        self._tight.card_prices()
        self._table.columns([])

    def totals(self) -> ClusterTotals:
        return totals_of(self._table)

    def learn(self, demand: Demand, *, backlog: bool = False) -> None:
        """Count a pod into the workload. Call it once a pod, whether the pod fits or not.

        `backlog` marks the pods that are found at start-up, in no order of time.
        """
        self._tight.workload.learn(demand, backlog=backlog)
        self._last_survey = None

    def card_cost(self, demand: Demand) -> CardPrices:
        """How this pod's cards are chosen, for `placement.place`."""
        policy = demand.card_policy or self._card_policy
        if policy is Policy.TIGHT:
            return self._tight.card_prices()
        return TIGHTEST if policy is Policy.BINPACK else ROOMIEST

    def place(
        self, demand: Demand, name: str, budget: SearchBudget | None = None
    ) -> Placement | Refusal:
        return place(self.node(name), demand, self._card_cost_on(demand, name), budget)

    def filter(
        self, demand: Demand, names: Sequence[str], budget: SearchBudget | None = None
    ) -> tuple[list[str], dict[Refusal, list[str]]]:
        """The nodes that fit, and the others by their refusal."""
        if not demand.containers:
            return list(names), {}
        survey = self._survey(demand)
        columns = self._columns_of(names)
        verdicts = survey.verdicts(columns, budget or SearchBudget())
        fits = verdicts == 0
        fitting = list(compress(names, fits.tobytes()))
        self._last_listed = _Listed([*fitting], self._table.layout_version, columns.compress(fits))
        others, verdicts = list(compress(names, (~fits).tobytes())), verdicts.compress(~fits)
        return fitting, {
            survey.refusal(verdict): list(compress(others, (verdicts == verdict).tobytes()))
            for verdict in np.bincount(verdicts).nonzero()[0].tolist()
        }

    def score(
        self, demand: Demand, names: Sequence[str], budget: SearchBudget | None = None
    ) -> list[int]:
        """Scores from 0 to `MAX_SCORE`, which the best node alone gets.

        kube-scheduler breaks ties at random, and the hold must be on the node that it picks.
        """
        survey = self._survey(demand)
        columns = self._columns_of(names)
        fitting = np.flatnonzero(survey.verdicts(columns, budget or SearchBudget()) == 0)
        scores = np.zeros(len(names), np.int64)
        if fitting.size:
            excess, best = self._ranked(survey, columns.take(fitting))
            span = max(excess.max(), 100 * _SAME_COST)
            scores[fitting] = np.rint((MAX_SCORE - 1) * (1 - excess / span))
            scores[fitting[best]] = MAX_SCORE
        listed: list[int] = scores.tolist()
        return listed

    def hosting(self, demand: Demand, names: Collection[str]) -> list[str]:
        """Those with the CPU and RAM for it. It is quick for the same `names` as last time."""
        table = self._table
        known = self._last_hosts
        if not (known and known.names is names and known.layout == table.layout_version):
            known = _Listed(names, table.layout_version, table.columns(list(names)))
            self._last_hosts = known
        cpu, ram = table.host_free.take(known.columns, axis=1)
        has_room = (cpu >= demand.cpu_millis) & (ram >= demand.ram_bytes)
        hosts = list(compress(names, has_room.tobytes()))
        self._last_listed = _Listed(
            [*hosts], table.layout_version, known.columns.compress(has_room)
        )
        return hosts

    def copies(self, demand: Demand, names: Sequence[str]) -> list[int]:
        """At most how many such pods each node has room for."""
        listed: list[int] = self._survey(demand).copies(self._table.columns(names)).tolist()
        return listed

    def best(self, demand: Demand, fitting: Sequence[str]) -> str:
        """Of nodes that have just passed `filter`."""
        if len(fitting) == 1:
            return fitting[0]
        survey, columns = self._survey(demand), self._columns_of(fitting)
        places = np.flatnonzero(survey.verdicts(columns, SearchBudget()) == 0)
        return fitting[int(places[self._ranked(survey, columns.take(places))[1]])]

    def _ranked(self, survey: Survey, columns: Ints) -> tuple[Floats, int]:
        """How much more each of these nodes costs than the best, and the place of that."""
        excess = self._node_costs(survey, columns)
        excess -= excess.min()
        tied = np.flatnonzero(excess <= _SAME_COST)
        return excess, int(tied[self._table.columns.first_by_name(columns[tied])])

    def _card_cost_on(self, demand: Demand, name: str) -> CardCost:
        node, cost = self.node(name), self._cost_beside_replicas(demand, name)
        if not (demand.memory_limit or node.headroom):
            return cost
        firm = self._tight.has_idle_cards_to_spare()
        return lambda *offer: cost(*offer) + bursts.surcharge(node, demand, *offer, firm=firm)

    def _cost_beside_replicas(self, demand: Demand, name: str) -> CardCost:
        prices = self.card_cost(demand)
        if (
            not has_replicas(demand)
            or (demand.card_policy or self._card_policy) is not Policy.TIGHT
        ):
            return prices
        surcharges = self._tight.replica_surcharges(demand, self._table.columns([name]))[:, 0]

        def cost(gpu: Gpu, free: Share, share: Share) -> float:
            return prices(gpu, free, share) + float(surcharges[self._table.rows[name][gpu.uuid]])

        return cost

    def _columns_of(self, names: Sequence[str]) -> Ints:
        # Comparing the names is several times quicker than looking each up again.
        last = self._last_listed
        if last and last.layout == self._table.layout_version and last.names == names:
            return last.columns
        return self._table.columns(names)

    def _survey(self, demand: Demand) -> Survey:
        # Prioritize follows filter for the same pod, mostly with no change between them.
        last, prices = self._last_survey, partial(self.card_cost, demand)
        if last and (last.version, last.demand) == (self._table.version, demand):
            return last
        self._last_survey = Survey(self._table, self._recall, demand, prices, self._failed_searches)
        return self._last_survey

    def _node_costs(self, survey: Survey, columns: Ints) -> Floats:
        """The cost of each node, all of which fit. The lowest wins."""
        demand = survey.demand
        # These costs depend on the other nodes too.
        is_relative = has_replicas(demand) or demand.memory_limit or self._table.headroom.any()
        if is_relative or (demand.node_policy or self._node_policy) is not Policy.TIGHT:
            return self._work_out_costs(survey, columns)
        work_out = partial(self._work_out_costs, survey)
        return self._recall.costs(demand, self._tight.card_prices(), columns, work_out)

    def _work_out_costs(self, survey: Survey, columns: Ints) -> Floats:
        demand, table = survey.demand, self._table
        before, after, surcharge, contention = self._card_choice(survey, columns)
        policy = demand.node_policy or self._node_policy
        if policy is Policy.TIGHT:
            costs = self._tight.node_costs(demand, columns, before, after) + surcharge + contention
            for screening in survey.screenings:
                if screening.count > 1 and table.wired.any():
                    costs += connectivity_costs(table, columns, screening)
            return costs
        idle = PART_LEFT.take(table.level).sum(axis=0).take(columns)
        idle -= (PART_LEFT.take(before) - PART_LEFT.take(after)).sum(axis=0)
        part: Floats = idle / np.maximum(table.serving_cards.take(columns), 1)
        # Even when spreading, a pod without GPUs keeps away from the idle ones.
        return contention + (part if policy is Policy.BINPACK or not demand.containers else -part)

    def _card_choice(
        self, survey: Survey, columns: Ints
    ) -> tuple[Ints, Ints, Floats | float, Floats | float]:
        """As `Survey.levels`, with each node's surcharges for the pod's replicas and for bursts."""
        demand, table = survey.demand, self._table
        tight_cards = (demand.card_policy or self._card_policy) is Policy.TIGHT
        tight_nodes = (demand.node_policy or self._node_policy) is Policy.TIGHT
        apart = has_replicas(demand) and (tight_cards or tight_nodes)
        is_simple = len(demand.containers) == 1 and not demand.scope
        contends = is_simple and (demand.memory_limit or table.headroom.any())
        if not (apart or contends):
            return *survey.levels(columns), 0.0, 0.0
        (screening,), at = survey.screenings, np.arange(len(columns))
        none = np.zeros((len(table.level), len(columns)))
        replicas = self._tight.replica_surcharges(demand, columns) if apart else none
        contention = none
        if contends:
            firm = self._tight.has_idle_cards_to_spare()
            contention = bursts.surcharges(table, columns, demand, screening, firm=firm)
        surcharges = replicas + contention if tight_cards else contention
        rows, after = try_alone(table, columns, screening, survey.prices, surcharges)
        before = table.level[rows, columns]
        return before, after, replicas[rows[0], at], contention[rows, at].sum(axis=0)
