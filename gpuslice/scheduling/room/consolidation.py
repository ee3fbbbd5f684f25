"""Moves that gather scattered pods, or empty a node or a card. Each works on a fork of the books.

Each move is into room that is free now, so the moves of a plan can be made in any order.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from functools import cache, partial
from typing import TypeVar

from gpuslice.domain.placement import SearchBudget
from gpuslice.domain.site import Site
from gpuslice.domain.steps import Steps
from gpuslice.scheduling.plan import Budgets
from gpuslice.scheduling.promise import Promise, State
from gpuslice.scheduling.room.gang_moves import holders_of, keep_slices, movers_with, why_gang_stays
from gpuslice.scheduling.room.relocator import Relocator
from gpuslice.scheduling.room.rules import why_not_moved
from gpuslice.scheduling.state.books import Books

# Of nodes, and then of cards.
MAX_TRIED = 1_000
_STEPS_PER_POD = 3_000

K = TypeVar("K")
# By the UID of each pod that moves: its replacement's slice.
Destinations = dict[str, Promise]
# By node and UUID, for each card in service: the pods that have some of it.
Tenants = dict[str, dict[str, set[str]]]


def tenants_of(books: Books, *, reservations: bool = True) -> Tenants:
    ledger, tenants = books.ledger, Tenants()
    for node in sorted(books.nodes.names):
        cards = {it.uuid: set[str]() for it in ledger.placer.node(node).gpus if it.in_service}
        for uid, promise in ledger.promises_on(node).items():
            for card, _ in promise.footprint.shares if reservations or not promise.reserved else ():
                if (gpu := ledger.gpu(node, card)) and gpu.in_service:
                    cards[gpu.uuid].add(uid)
        tenants |= {node: cards} if cards else {}
    return tenants


def consolidate(fork: Books, most: int, budgets: Budgets, now: float) -> Steps[Destinations]:
    """Empty whole nodes and then shared cards, the cheapest first, and start no idle one."""
    gathering = _Gathering(fork, most, budgets, now)
    on_nodes = {node: set[str]().union(*it.values()) for node, it in tenants_of(fork).items()}
    idle = {node for node, uids in on_nodes.items() if not uids}
    for node in gathering.cheapest_first(on_nodes):
        received = any(it.node == node for it in gathering.moves.values())
        if not received and (yield from gathering.move(on_nodes[node], idle | {node})):
            idle.add(node)
    on_cards = {
        Site(node, (card,)): uids
        for node, cards in tenants_of(fork).items()
        for card, uids in cards.items()
        if node not in idle
    }
    for site in [site for site, uids in on_cards.items() if not uids]:
        gathering.close(site)
    for site in gathering.cheapest_first(on_cards):
        kept = (it.footprint for it in gathering.moves.values() if it.node == site.node)
        received = any(site.cards[0] in dict(it.shares) for it in kept)
        if not received and (yield from gathering.move(on_cards[site], idle)):
            gathering.close(site)
    return gathering.moves


def evacuate(fork: Books, site: Site, uids: Collection[str], now: float) -> Steps[Destinations]:
    """A place for as many of the pods as can have one, whether they consent or not.

    A gang has members elsewhere too, so it gets one only if all of it consents.
    """
    relocator, moves = Relocator(fork), Destinations()
    fork.ledger.close("the cards that are drained", site.node, site.cards)
    for gang in filter(None, dict.fromkeys(map(fork.roster.gang_of, _largest_first(fork, uids)))):
        yield
        if not why_gang_stays(fork, gang, now):
            moves |= keep_slices(fork, gang, () if site.cards else [site.node])
    for uid in _largest_first(fork, filter(relocator.can_move, uids)):
        yield
        barred = fork.replicas.unfit_nodes(uid).union(() if site.cards else [site.node])
        may_move = not why_not_moved(fork, uid, now, asked=True)
        if may_move and (kept := relocator.keep_slice(uid, SearchBudget(_STEPS_PER_POD), barred)):
            moves[uid] = kept
    return moves


def rehouse(
    fork: Books, uids: Collection[str], barred: Collection[str], budgets: Budgets, now: float
) -> Steps[Destinations]:
    """A place for all of the pods, if all may move and can have one."""
    gathering = _Gathering(fork, len(uids), budgets, now)
    yield from gathering.move(uids, barred)
    return gathering.moves


class _Gathering:
    def __init__(self, books: Books, most: int, budgets: Budgets, now: float) -> None:
        self.moves = Destinations()
        self._books = books
        self._relocator = Relocator(books)
        self._most = most
        self._budgets = budgets
        self._now = now
        self._gang_stays = cache(lambda gang: why_gang_stays(books, gang, now))

    def cheapest_first(self, tenants: Mapping[K, Collection[str]]) -> list[K]:
        """Of those that have pods, all of which may move."""
        able = [key for key, uids in tenants.items() if uids and all(map(self._may_move, uids))]
        able.sort(
            key=lambda it: (len(tenants[it]), sum(_size(self._books, uid) for uid in tenants[it]))
        )
        return able[:MAX_TRIED]

    def close(self, site: Site) -> None:
        self._books.ledger.close(f"idle {site}", site.node, site.cards)

    def move(self, uids: Collection[str], barred: Collection[str]) -> Steps[bool]:
        """All of them, with their gangs, or none."""
        books, moves = self._books, Destinations()
        leads = {books.roster.gang_of(uid) or uid: uid for uid in uids}.values()
        uids = {it for uid in leads for it in movers_with(books, uid)} - self.moves.keys()
        draws = Counter(filter(None, map(self._budgets.of.get, [*self.moves, *uids])))
        within = all(count <= self._budgets.allowed.get(key, 0) for key, count in draws.items())
        if not (
            within and len(self.moves) + len(uids) <= self._most and all(map(self._may_move, uids))
        ):
            return False
        with self._books.ledger.what_if() as trial:
            for uid in _largest_first(self._books, uids):
                yield
                if uid not in moves:
                    if not (kept := self._keep_room_for(uid, barred)):
                        return False
                    moves |= kept
            trial.commit()
        self.moves |= moves
        return True

    def _keep_room_for(self, uid: str, barred: Collection[str]) -> Destinations:
        if gang := self._books.roster.gang_of(uid):
            # Off all its nodes if it can, so that one restart frees as much as it may.
            own = {it.node for it in holders_of(self._books, gang).values()}
            keep = partial(keep_slices, self._books, gang, as_close=True)
            return keep(own.union(barred)) or keep(barred)
        avoided = self._relocator.barred_nodes(uid).union(barred)
        kept = self._relocator.keep_slice(uid, SearchBudget(_STEPS_PER_POD), avoided)
        return {uid: kept} if kept else {}

    def _may_move(self, uid: str) -> bool:
        if gang := self._books.roster.gang_of(uid):
            may_move = self._books.replicas.gangs_may_move and self._relocator.is_replaceable(uid)
            return may_move and not self._gang_stays(gang)
        return self._relocator.can_move(uid) and not why_not_moved(self._books, uid, self._now)


def _largest_first(books: Books, uids: Iterable[str]) -> list[str]:
    return sorted(uids, key=lambda uid: (-_size(books, uid), uid))


def _size(books: Books, uid: str) -> int:
    shares = books.ledger.in_state(State.BOUND)[uid].footprint.shares
    return sum(share.memory_bytes for _, share in shares)
