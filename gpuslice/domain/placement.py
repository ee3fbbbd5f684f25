"""Fit a pod's containers onto one node's cards."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from itertools import islice
from math import comb
from operator import itemgetter

from gpuslice.domain.allocation import Grant, Slice, peak_shares
from gpuslice.domain.demand import ContainerDemand, Demand, Role
from gpuslice.domain.eligibility import closed, gate_of, share_on, shortage
from gpuslice.domain.inventory import NOTHING, Gpu, Share
from gpuslice.domain.node_state import NodeState
from gpuslice.domain.refusal import Cause, Refusal
from gpuslice.domain.request import GpuRequest
from gpuslice.domain.topology import best_connected, connection, groups_of, has_topology

# Several containers make this bin packing, so the search is cut off. Equal cards and equal states
# are tried once, which keeps real pods far below the limit.
MAX_SEARCH_STEPS = 750

Placement = tuple[Grant, ...]
# The cost of putting a share on a card that has this much free; the lowest wins.
CardCost = Callable[[Gpu, Share, Share], float]


@dataclass(slots=True)
class SearchBudget:
    """Bounds a run of searches with no clock. A step is about one container tried on eight cards.

    A search that has begun is finished, so its result never depends on those before it.
    """

    steps: float = float("inf")
    steps_per_search: int = MAX_SEARCH_STEPS

    @property
    def spent(self) -> bool:
        return self.steps <= 0


def place(
    node: NodeState, demand: Demand, card_cost: CardCost, budget: SearchBudget | None = None
) -> Placement | Refusal:
    if not demand.containers:
        return ()
    budget = budget or SearchBudget()
    budget.steps -= 1 + len(demand.containers) * _steps_for(node.gpus)
    if cause := closed(gate_of(node), demand):
        return Refusal(cause)
    for container in demand.containers:
        if cause := shortage(node, container, demand.cards):
            return Refusal(cause, container)
    if demand.scope is None:
        found = _search(node, demand, card_cost, range(len(node.gpus)), budget)
        return found or Refusal(Cause.CONTAINERS_TOGETHER)
    groups: dict[int, list[int]] = {}
    for card, group in enumerate(groups_of(node.gpus, demand.scope)):
        groups.setdefault(group, []).append(card)
    fitting = [
        (_merit(node, found, card_cost, cards), found)
        for cards in groups.values()
        if (found := _search(node, demand, card_cost, cards, budget))
    ]
    return min(fitting, key=lambda each: each[0])[1] if fitting else Refusal(Cause.TOPOLOGY)


def search_order(demand: Demand) -> list[int]:
    """The indices of the containers that run together, largest first."""
    sizes = {
        index: (request.memory_ratio, request.memory_bytes, request.core, request.count)
        for index, container in enumerate(demand.containers)
        if container.role is not Role.INIT and (request := container.request)
    }
    return sorted(sizes, key=sizes.__getitem__, reverse=True)


def _steps_for(cards: Sized) -> int:
    return 1 + (len(cards) - 1) // 8


def _search(
    node: NodeState, demand: Demand, card_cost: CardCost, cards: Sequence[int], budget: SearchBudget
) -> Placement | None:
    limit = budget.steps_per_search * len(cards) // len(node.gpus)
    for by_links in (True, False) if any(map(has_topology, node.gpus)) else (False,):
        search = _Search(node, demand, card_cost, cards, by_links=by_links)
        # The filter has promised at least what taking the cheapest cards achieves.
        least = len(demand.containers) * _steps_for(cards)
        found = search.run(least + (limit // 2 if by_links else limit))
        budget.steps -= search.steps
        if found or not search.gave_up:
            break
    return found


def _merit(
    node: NodeState, placement: Placement, card_cost: CardCost, group: Sequence[int]
) -> tuple[int, float, int]:
    """Ranks placements in different groups: by links, cost, and then the fuller group."""
    taken = peak_shares(placement)
    cards = [card for card in group if node.gpus[card].uuid in taken]
    costs = [card_cost(node.gpus[at], node.free(at), taken[node.gpus[at].uuid]) for at in cards]
    idle = sum(node.used[card] == NOTHING for card in group)
    return -connection(node.gpus, cards), sum(costs), idle


class _Search:
    """Backtracks over the containers that run together, largest first.

    Init containers run one at a time, so each is fitted afterwards, beside its sidecars alone.
    """

    def __init__(
        self,
        node: NodeState,
        demand: Demand,
        card_cost: CardCost,
        cards: Sequence[int],
        *,
        by_links: bool,
    ) -> None:
        self._node = node
        self._demand = demand
        self._card_cost = card_cost
        self._by_links = by_links
        self._cards = {
            gpu.uuid: card
            for card in cards
            if (gpu := node.gpus[card]).in_service and demand.cards.accepts(gpu)
        }
        self._gpus = {uuid: node.gpus[card] for uuid, card in self._cards.items()}
        self._free = {uuid: node.free(card) for uuid, card in self._cards.items()}
        self._capacity = {uuid: gpu.capacity for uuid, gpu in self._gpus.items()}
        self._offers: dict[tuple[GpuRequest, str, Share], tuple[float, Slice] | None] = {}
        self._dead_ends: set[Hashable] = set()
        self.steps = self._limit = 0
        self.gave_up = False

    def run(self, limit: int) -> Placement | None:
        self._limit, containers = limit, self._demand.containers
        return self._extend([containers[index] for index in search_order(self._demand)], (), {})

    def _extend(
        self, rest: Sequence[ContainerDemand], placed: Placement, taken: Mapping[str, Share]
    ) -> Placement | None:
        sidecars = tuple(grant for grant in placed if grant.role is Role.SIDECAR)
        state = len(rest), frozenset(taken.items()), sidecars
        if state in self._dead_ends:
            return None
        self.gave_up = self.steps > self._limit
        if self.gave_up:
            return None
        if not rest:
            return self._with_init_containers(placed)
        container = rest[0]
        for slices in self._choices(container, sidecars, taken):
            grant = Grant(container.name, container.role, slices)
            more = {piece.uuid: taken.get(piece.uuid, NOTHING) + piece.share for piece in slices}
            found = self._extend(rest[1:], (*placed, grant), {**taken, **more})
            if found or self.gave_up:
                return found
            self.steps += len(slices) > 1
        self._dead_ends.add(state)
        return None

    def _choices(
        self, container: ContainerDemand, sidecars: Placement, taken: Mapping[str, Share]
    ) -> Iterator[tuple[Slice, ...]]:
        """Every set of cards for the container, best first."""
        count = container.request.count
        options = self._options(container, taken)
        if len(options) < count:
            return
        preferred = self._preferred(container, options)
        yield preferred[0]
        kinds = {piece.uuid: self._kind(piece.uuid, sidecars, taken) for piece in options}

        by_sort: dict[Hashable, tuple[Slice, ...]] = {}
        for slices in preferred if len(preferred) > 1 else ():
            sort = frozenset(Counter(kinds[piece.uuid] for piece in slices).items())
            by_sort.setdefault(sort, slices)
        yield from islice(by_sort.values(), 1, None)
        if len(preferred) < comb(len(options), count):
            for slices in _distinct_sets(options, kinds, count):
                if slices != preferred[0]:
                    yield slices

    def _preferred(
        self, container: ContainerDemand, options: Sequence[Slice]
    ) -> list[tuple[Slice, ...]]:
        request = container.request
        # One whole card has no links of its own, but should not split a well-connected group.
        if not self._by_links or (request.count == 1 and request.memory_ratio < 100):
            return [tuple(options[: request.count])]
        by_card = {self._cards[piece.uuid]: piece for piece in options}
        sets = best_connected(self._node.gpus, list(by_card), request.count)
        self.steps += len(sets) * request.count // 16
        return [tuple(by_card[card] for card in cards) for cards in sets]

    def _kind(self, uuid: str, sidecars: Placement, taken: Mapping[str, Share]) -> Hashable:
        """Cards of one kind are interchangeable for the rest of the search."""
        return (
            self._capacity[uuid],
            taken.get(uuid),
            tuple(any(piece.uuid == uuid for piece in grant.slices) for grant in sidecars),
            self._free[uuid],
        )

    def _options(self, container: ContainerDemand, taken: Mapping[str, Share]) -> list[Slice]:
        """The container's slice on each card that has room for it, best first."""
        self.steps += _steps_for(self._gpus)
        costed = []
        for uuid in self._gpus:
            key = container.request, uuid, taken.get(uuid, NOTHING)
            if key not in self._offers:
                self._offers[key] = self._offer(*key)
            if offer := self._offers[key]:
                costed.append(offer)
        costed.sort(key=itemgetter(0))
        return [piece for _, piece in costed]

    def _offer(self, request: GpuRequest, uuid: str, taken: Share) -> tuple[float, Slice] | None:
        gpu, free = self._gpus[uuid], self._free[uuid] - taken
        share = share_on(gpu, request)
        if share is None or not share.within(free):
            return None
        piece = Slice(uuid, share.core, share.memory_bytes, exclusive=share.slots > 1)
        return self._card_cost(gpu, free, share), piece

    def _with_init_containers(self, lasting: Placement) -> Placement | None:
        by_name = {grant.container: grant for grant in lasting}
        grants: Placement = ()
        for container in self._demand.containers:
            grant = by_name.get(container.name) or self._fit_init(container, grants, lasting)
            if grant is None:
                return None
            grants = (*grants, grant)
        return grants

    def _fit_init(
        self, container: ContainerDemand, earlier: Placement, lasting: Placement
    ) -> Grant | None:
        sidecars = peak_shares(tuple(grant for grant in earlier if grant.role is Role.SIDECAR))
        options = self._options(container, sidecars)
        if len(options) < container.request.count:
            return None
        # Cards that the pod holds anyway come first, since there the init container is cheapest.
        held = {piece.uuid for grant in earlier + lasting for piece in grant.slices}
        options.sort(key=lambda piece: piece.uuid not in held)
        on_held = [piece for piece in options if piece.uuid in held]
        enough = len(on_held) >= container.request.count
        slices = self._preferred(container, on_held if enough else options)[0]
        return Grant(container.name, container.role, slices)


def _distinct_sets(
    options: Sequence[Slice], kinds: Mapping[str, Hashable], count: int
) -> Iterator[tuple[Slice, ...]]:
    """Every choice of `count` options, best first, but for those that swap cards of one kind."""
    if count == 0:
        yield ()
        return
    tried = set()
    for index in range(len(options) - count + 1):
        first = options[index]
        if kinds[first.uuid] not in tried:
            tried.add(kinds[first.uuid])
            for rest in _distinct_sets(options[index + 1 :], kinds, count - 1):
                yield (first, *rest)
