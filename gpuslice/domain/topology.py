"""How a node's cards are connected, and which sets of them are connected best."""

from collections.abc import Hashable, Sequence
from functools import lru_cache
from itertools import combinations
from math import comb

from gpuslice.domain.demand import Scope
from gpuslice.domain.inventory import Gpu

# Past this many sets, one set is grown from each card in place of trying them all.
MAX_SETS_TRIED = 2_000

# Each outweighs any sum of the lesser ones on a node of 64 cards, which has under 2**12 pairs.
_NUMA, _PCIE, _LANE, _NVLINK = 1, 1 << 12, 1 << 24, 1 << 44
_MAX_LANES = 255

Links = tuple[tuple[int, ...], ...]


def groups_of(gpus: Sequence[Gpu], scope: Scope) -> list[int]:
    """Each card's group, counted from 0. A card whose place is unknown is a group of its own."""
    numbers: dict[Hashable, int] = {}
    return [numbers.setdefault(_place(gpu, scope) or gpu.uuid, len(numbers)) for gpu in gpus]


def _place(gpu: Gpu, scope: Scope) -> Hashable:
    if scope is Scope.PCIE and gpu.pcie_id:
        return gpu.numa_node, gpu.pcie_id
    if scope is Scope.NUMA and gpu.numa_node is not None:
        return (gpu.numa_node,)
    return None


def nvlink_islands(gpus: Sequence[Gpu]) -> list[int]:
    """Each card's group of cards that NVLinks join, directly or through one another."""
    cards = {gpu.uuid: card for card, gpu in enumerate(gpus)}
    switched = next((card for card, gpu in enumerate(gpus) if gpu.nvswitch_links), 0)
    islands = [switched if gpu.nvswitch_links else card for card, gpu in enumerate(gpus)]
    for card, gpu in enumerate(gpus):
        for peer, lanes in gpu.nvlinks:
            ours, theirs = islands[card], islands[cards.get(peer, card)]
            if lanes > 0 and ours != theirs:
                islands = [ours if island == theirs else island for island in islands]
    return islands


def has_topology(gpu: Gpu) -> bool:
    return bool(gpu.nvlinks or gpu.nvswitch_links or gpu.pcie_id or gpu.numa_node is not None)


def best_connected(
    gpus: tuple[Gpu, ...], options: Sequence[int], count: int
) -> list[tuple[int, ...]]:
    """Sets of `count` cards out of `options`, which come cheapest first; the best set first.

    Among equals the set wins that cuts the fewest links to the other options, so that
    well-connected groups stay whole for later pods.
    """
    links = _links(gpus)
    reach = {card: sum(links[card][other] for other in options) for card in options}
    if comb(len(options), count) <= MAX_SETS_TRIED:
        sets = list(combinations(options, count))
    else:
        sets = [_grown_from(seed, options, count, links) for seed in options]

    def rank(cards: tuple[int, ...]) -> tuple[int, int]:
        return -_inside(links, cards), sum(reach[card] for card in cards)

    return sorted(sets, key=rank)


def connection(gpus: tuple[Gpu, ...], cards: Sequence[int]) -> int:
    """Larger for cards that are connected better."""
    return _inside(_links(gpus), cards)


def _inside(links: Links, cards: Sequence[int]) -> int:
    return sum(links[one][other] for one, other in combinations(cards, 2))


def _grown_from(seed: int, options: Sequence[int], count: int, links: Links) -> tuple[int, ...]:
    chosen = [seed]
    pull = {card: links[seed][card] for card in options if card != seed}
    while len(chosen) < count:
        chosen.append(max(pull, key=pull.__getitem__))
        del pull[chosen[-1]]
        for card in pull:
            pull[card] += links[chosen[-1]][card]
    return tuple(chosen)


@lru_cache(maxsize=64)
def _links(gpus: tuple[Gpu, ...]) -> Links:
    return tuple(tuple(_link(one, other) for other in gpus) for one in gpus)


def _link(one: Gpu, other: Gpu) -> int:
    if one is other:
        return 0
    lanes = max(
        dict(one.nvlinks).get(other.uuid, 0),
        dict(other.nvlinks).get(one.uuid, 0),
        min(one.nvswitch_links, other.nvswitch_links),
    )
    weight = _NVLINK + _LANE * min(lanes, _MAX_LANES) if lanes > 0 else 0
    for scope, worth in ((Scope.PCIE, _PCIE), (Scope.NUMA, _NUMA)):
        if (place := _place(one, scope)) and place == _place(other, scope):
            weight += worth
    return weight
