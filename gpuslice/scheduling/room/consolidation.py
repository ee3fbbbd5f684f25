"""Plans to gather scattered pods, or to empty a node or a card.

Each move is into room that is free now, so the moves of a plan can be made in any order.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import TypeVar

from gpuslice.domain.placement import SearchBudget
from gpuslice.domain.site import Site
from gpuslice.scheduling.room.relocator import Relocator
from gpuslice.scheduling.room.victims import Budgets
from gpuslice.scheduling.state.books import Books
from gpuslice.scheduling.state.promise import Promise, State

# Of nodes, and then of cards.
MAX_TRIED = 1_000
_STEPS_PER_POD = 3_000

K = TypeVar("K")
# By the UID of each pod that moves: its replacement's slice.
Plan = dict[str, Promise]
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


def consolidate(books: Books, most: int, budgets: Budgets) -> Plan:
    """Empty whole nodes and then shared cards, the cheapest first, and start no idle one."""
    ledger, gathering = books.ledger, _Gathering(books, most, budgets)
    with ledger.what_if():
        on_nodes = {node: set[str]().union(*it.values()) for node, it in tenants_of(books).items()}
        idle = {node for node, uids in on_nodes.items() if not uids}
        for node in gathering.cheapest_first(on_nodes):
            received = any(it.node == node for it in gathering.plan.values())
            if not received and gathering.move(on_nodes[node], idle | {node}):
                idle.add(node)
        on_cards = {
            Site(node, (card,)): uids
            for node, cards in tenants_of(books).items()
            for card, uids in cards.items()
            if node not in idle
        }
        for site in [site for site, uids in on_cards.items() if not uids]:
            gathering.close(site)
        for site in gathering.cheapest_first(on_cards):
            kept = (it.footprint for it in gathering.plan.values() if it.node == site.node)
            received = any(site.cards[0] in dict(it.shares) for it in kept)
            if not received and gathering.move(on_cards[site], idle):
                gathering.close(site)
    return gathering.plan


def evacuate(books: Books, site: Site, uids: Iterable[str]) -> Plan:
    """A place for as many of the pods as can have one, whether they consent or not."""
    relocator, plan = Relocator(books), Plan()
    with books.ledger.what_if():
        relocator.close("the cards that are drained", site.node, site.cards)
        for uid in _largest_first(books, filter(relocator.can_move, uids)):
            barred = books.replicas.unfit_nodes(uid).union(() if site.cards else [site.node])
            if kept := relocator.keep_slice(uid, SearchBudget(_STEPS_PER_POD), barred):
                plan[uid] = kept
    return plan


def rehouse(books: Books, uids: Collection[str], barred: Collection[str], budgets: Budgets) -> Plan:
    """A place for all of the pods, if all consent and can have one."""
    gathering = _Gathering(books, len(uids), budgets)
    with books.ledger.what_if():
        gathering.move(uids, barred)
    return gathering.plan


class _Gathering:
    def __init__(self, books: Books, most: int, budgets: Budgets) -> None:
        self.plan = Plan()
        self._books = books
        self._relocator = Relocator(books)
        self._most = most
        self._budgets = budgets

    def cheapest_first(self, tenants: Mapping[K, Collection[str]]) -> list[K]:
        """Of those that have pods, all of which may move."""
        able = [key for key, uids in tenants.items() if uids and all(map(self._may_move, uids))]
        able.sort(
            key=lambda it: (len(tenants[it]), sum(_size(self._books, uid) for uid in tenants[it]))
        )
        return able[:MAX_TRIED]

    def close(self, site: Site) -> None:
        self._relocator.close(f"idle {site}", site.node, site.cards)

    def move(self, uids: Collection[str], barred: Collection[str]) -> bool:
        """All of them, or none."""
        relocator, plan = self._relocator, Plan()
        draws = Counter(filter(None, map(self._budgets.of.get, [*self.plan, *uids])))
        within = all(count <= self._budgets.allowed.get(key, 0) for key, count in draws.items())
        if not within or len(self.plan) + len(uids) > self._most:
            return False
        with self._books.ledger.what_if() as trial:
            for uid in _largest_first(self._books, uids):
                avoided, budget = (
                    relocator.barred_nodes(uid).union(barred),
                    SearchBudget(_STEPS_PER_POD),
                )
                kept = self._may_move(uid) and relocator.keep_slice(uid, budget, avoided)
                if not kept:
                    return False
                plan[uid] = kept
            trial.commit()
        self.plan |= plan
        return True

    def _may_move(self, uid: str) -> bool:
        return self._books.replicas.consents(uid) and self._relocator.can_move(uid)


def _largest_first(books: Books, uids: Iterable[str]) -> list[str]:
    return sorted(uids, key=lambda uid: (-_size(books, uid), uid))


def _size(books: Books, uid: str) -> int:
    shares = books.ledger.in_state(State.BOUND)[uid].footprint.shares
    return sum(share.memory_bytes for _, share in shares)
