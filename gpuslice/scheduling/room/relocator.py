"""Find a slice for the replacement of a bound pod, in room that is free while that runs."""

from collections.abc import Container
from itertools import compress

from msgspec.structs import replace

from gpuslice.domain.demand import Demand
from gpuslice.domain.node_rules import NodeRules
from gpuslice.domain.placement import SearchBudget
from gpuslice.domain.refusal import Refusal
from gpuslice.domain.site import Site
from gpuslice.scheduling.placing.waitlist import NODES_PER_STEP
from gpuslice.scheduling.pods import PendingPod, UnboundPod
from gpuslice.scheduling.promise import Promise, State
from gpuslice.scheduling.state.books import Books
from gpuslice.scheduling.state.fitter import only_on

_STEPS = 10
_OWN_CARDS = "the cards that the pod leaves"


def replacement_of(uid: str) -> str:
    """What the ledger calls the pod that does not exist yet."""
    return f"replacement of {uid}"


def replacement_spec(books: Books, uid: str, to: Site | None) -> UnboundPod:
    """What that pod will ask for, whether or not it is in a gang."""
    replica, old = books.replicas.bound[uid], books.ledger.in_state(State.BOUND)[uid]
    return UnboundPod(
        uid=replacement_of(uid),
        demand=only_on(replica.demand, to.cards) if to else replica.demand,
        namespace=old.namespace,
        priority=old.priority,
        rules=replica.rules,
    )


class Relocator:
    """It remembers where there was room, so make one for each plan."""

    def __init__(self, books: Books) -> None:
        self._books = books
        self._ledger = books.ledger
        self._replicas = books.replicas
        self._roomy: dict[tuple[Demand, NodeRules], list[str]] = {}

    def can_move(self, uid: str) -> bool:
        """Alone."""
        return self.is_replaceable(uid) and not self._books.roster.gang_of(uid)

    def is_replaceable(self, uid: str) -> bool:
        """Whether a controller would replace it, and it is not on its way already."""
        moving = self._ledger.get(replacement_of(uid)) or uid in self._ledger.leaving
        return uid in self._replicas.bound and not moving

    def has_room_elsewhere(self, uid: str, budget: SearchBudget) -> bool:
        """If it went alone."""
        replica, old = self._replicas.bound[uid], self._ledger.in_state(State.BOUND)[uid]
        if (kind := (replica.demand, replica.rules)) not in self._roomy:
            self._roomy[kind] = [] if budget.spent else self._with_room(*kind, (), budget)
        barred = self.barred_nodes(uid)
        nodes = (node for node in self._roomy[kind] if node not in barred)
        return any(node != old.node or self._fits_other_cards(uid, old) for node in nodes)

    def barred_nodes(self, uid: str) -> frozenset[str]:
        """Among them is the one that it has come from."""
        return self._replicas.unfit_nodes(uid) | {self._replicas.bound[uid].moved_from}

    def keep_slice(
        self, uid: str, budget: SearchBudget, barred: Container[str] = (), to: Site | None = None
    ) -> Promise | None:
        """Promise the best slice that is on none of the pod's own cards.

        Its team is charged for that only once the pod has gone.
        """
        ledger, fitter, replica = self._ledger, self._books.fitter, self._replicas.bound[uid]
        old = ledger.in_state(State.BOUND)[uid]
        spec = replace(replacement_spec(self._books, uid, to), controller=replica.controller)
        pod = PendingPod(spec, (0, 0, 0))
        with ledger.what_if() as trial:
            # Its team's max must hold for what it has afterwards.
            ledger.amend(uid, charged=False)
            ledger.close(_OWN_CARDS, old.node, [card for card, _ in old.footprint.shares])
            node = self._admitting(pod, to.node) if to else self._best_node(pod, barred, budget)
            if not node or isinstance(fitter.grant(pod, node, State.AWAITED, budget), Refusal):
                return None
            ledger.drop(_OWN_CARDS)
            ledger.amend(spec.uid, charged=False)
            ledger.put(uid, old)
            trial.commit()
        return ledger.get(spec.uid)

    def _admitting(self, pod: PendingPod, node: str) -> str | None:
        suits = self._books.nodes.suits(node, pod.spec.rules)
        return node if suits and self._ledger.placer.node(node).hosts(pod.demand) else None

    def _best_node(
        self, pod: PendingPod, barred: Container[str], budget: SearchBudget
    ) -> str | None:
        fitter = self._books.fitter
        nodes = self._with_room(pod.demand, pod.spec.rules, barred, budget)
        fitting = fitter.filter(pod, nodes, budget)[0] if nodes else []
        liked = self._books.nodes.most_preferred(pod.spec.rules, fitting)
        return self._ledger.placer.best(fitter.demand(pod), liked) if liked else None

    def _with_room(
        self, demand: Demand, rules: NodeRules, barred: Container[str], budget: SearchBudget
    ) -> list[str]:
        nodes = [node for node in self._books.nodes.suitable(rules) if node not in barred]
        budget.steps -= _STEPS + len(nodes) / NODES_PER_STEP
        return list(compress(nodes, self._ledger.placer.copies(demand, nodes))) if nodes else []

    def _fits_other_cards(self, uid: str, old: Promise) -> bool:
        placer, demand = self._ledger.placer, self._replicas.bound[uid].demand
        gpus = (self._ledger.gpu(old.node, card) for card, _ in old.footprint.shares)
        own = demand.cards.exclude_uuids.union(gpu.uuid.lower() for gpu in gpus if gpu)
        elsewhere = replace(demand, cards=replace(demand.cards, exclude_uuids=own))
        return not isinstance(placer.place(elsewhere, old.node, SearchBudget(60)), Refusal)
