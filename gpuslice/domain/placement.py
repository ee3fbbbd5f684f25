"""Fit a pod's containers onto one node's cards."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence

from gpuslice.domain.allocation import Grant, Slice, peak_shares
from gpuslice.domain.demand import CardFilter, ContainerDemand, Demand, Role
from gpuslice.domain.inventory import NOTHING, Gpu, Mode, Share
from gpuslice.domain.node_state import NodeState
from gpuslice.domain.refusal import Cause, Refusal

# Several containers make this bin packing, so the search is cut off. Equal cards are tried once,
# which keeps real pods far below the limit.
MAX_SEARCH_STEPS = 2_000

Placement = tuple[Grant, ...]
# The cost of putting a share on a card that has this much free; the lowest wins.
CardCost = Callable[[Gpu, Share, Share], float]


def place(node: NodeState, demand: Demand, card_cost: CardCost) -> Placement | Refusal:
    if not demand.containers:
        return ()
    if refusal := _closed(node, demand):
        return refusal
    for container in demand.containers:
        if cause := _shortage(node, container, demand.cards):
            return Refusal(cause, container)
    return _Search(node, demand, card_cost).run() or Refusal(Cause.CONTAINERS_TOGETHER)


def _closed(node: NodeState, demand: Demand) -> Refusal | None:
    if node.device_fault:
        return Refusal(Cause.DEVICE_UNREADABLE)
    if node.inventory is None or not node.gpus:
        return Refusal(Cause.NO_GPUS)
    if node.inventory.served_by_agent and not demand.reaches_agent:
        return Refusal(Cause.WEBHOOK_SKIPPED)
    if node.allocation_fault:
        return Refusal(Cause.ALLOCATION_UNREADABLE)
    return None


def _shortage(node: NodeState, container: ContainerDemand, cards: CardFilter) -> Cause | None:
    """The first check, in the order of `Cause`, that leaves the container too few cards."""
    request = container.request
    if len(node.gpus) < request.count:
        return Cause.TOO_FEW_GPUS
    obstacles = [
        _obstacle(gpu, node.free(card), request.share_of(gpu), cards)
        for card, gpu in enumerate(node.gpus)
    ]
    missing = request.count - obstacles.count(None)
    if missing <= 0:
        return None
    nearest_misses = sorted(filter(None, obstacles), key=lambda cause: -cause.value)
    return nearest_misses[missing - 1]


def _obstacle(gpu: Gpu, free: Share, share: Share | None, cards: CardFilter) -> Cause | None:
    if not cards.accepts(gpu):
        return Cause.FILTERED_OUT
    # A lost card may report no size, so its health is the truer reason.
    if share is None or not share.within(gpu.capacity):
        return Cause.TOO_SMALL if gpu.healthy or gpu.memory_bytes else Cause.UNHEALTHY
    if not gpu.healthy:
        return Cause.UNHEALTHY
    if gpu.mode is not Mode.SLICES:
        return Cause.OTHER_MODE
    if share.memory_bytes > free.memory_bytes:
        return Cause.MEMORY
    if share.core > free.core:
        return Cause.CORE
    return Cause.SLOTS if share.slots > free.slots else None


class _Search:
    """Backtracks over the containers that run together, largest first.

    Init containers run one at a time, so each is fitted afterwards, beside its sidecars alone.
    """

    def __init__(self, node: NodeState, demand: Demand, card_cost: CardCost) -> None:
        self._demand = demand
        self._card_cost = card_cost
        usable = [
            card
            for card, gpu in enumerate(node.gpus)
            if gpu.in_service and demand.cards.accepts(gpu)
        ]
        self._gpus = {node.gpus[card].uuid: node.gpus[card] for card in usable}
        self._free = {node.gpus[card].uuid: node.free(card) for card in usable}
        self._steps_left = MAX_SEARCH_STEPS

    def run(self) -> Placement | None:
        lasting = [each for each in self._demand.containers if each.role is not Role.INIT]
        lasting.sort(key=self._size, reverse=True)
        return self._extend(lasting, ())

    def _size(self, container: ContainerDemand) -> tuple[int, int, int]:
        shares = [container.request.share_of(gpu) or NOTHING for gpu in self._gpus.values()]
        request = container.request
        return max(share.memory_bytes for share in shares), request.core, request.count

    def _extend(self, rest: Sequence[ContainerDemand], placed: Placement) -> Placement | None:
        if not rest:
            return self._with_init_containers(placed)
        container = rest[0]
        options = self._options(container, peak_shares(placed))
        kinds = {piece.uuid: self._kind(piece.uuid, placed) for piece in options}
        for slices in _distinct_sets(options, kinds, container.request.count):
            self._steps_left -= 1
            if self._steps_left < 0:
                return None
            grant = Grant(container.name, container.role, slices)
            if found := self._extend(rest[1:], (*placed, grant)):
                return found
        return None

    def _kind(self, uuid: str, placed: Placement) -> Hashable:
        """Cards of one kind are interchangeable for the rest of the search."""
        sidecars = [grant for grant in placed if grant.role is Role.SIDECAR]
        return (
            self._gpus[uuid].capacity,
            self._free[uuid] - peak_shares(placed).get(uuid, NOTHING),
            tuple(any(piece.uuid == uuid for piece in grant.slices) for grant in sidecars),
            self._free[uuid],
        )

    def _options(self, container: ContainerDemand, taken: Mapping[str, Share]) -> list[Slice]:
        """The container's slice on each card that has room for it, best first."""
        costed = []
        for uuid, gpu in self._gpus.items():
            free = self._free[uuid] - taken.get(uuid, NOTHING)
            share = container.request.share_of(gpu)
            if share is not None and share.within(free):
                piece = Slice(uuid, share.core, share.memory_bytes)
                costed.append((self._card_cost(gpu, free, share), piece))
        costed.sort(key=lambda option: option[0])
        return [piece for _, piece in costed]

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
        return Grant(container.name, container.role, tuple(options[: container.request.count]))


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
