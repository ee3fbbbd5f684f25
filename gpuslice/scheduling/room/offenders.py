"""The backstop's rule: which pods must go for staying over their memory grants.

Only the node's own promises are looked at, so no Device can reach a pod of another node. Those that
are leaving count as gone, and room that is only kept or held counts as nobody's.
"""

from collections.abc import Collection, Container, Iterator, Mapping
from dataclasses import dataclass

from gpuslice.domain.inventory import Excess, Gpu, Mode
from gpuslice.domain.quantity import readable_bytes
from gpuslice.domain.reasons import Reason
from gpuslice.scheduling.plan import Neighbour, Plan, Remedy, Victim
from gpuslice.scheduling.promise import Promise, State
from gpuslice.scheduling.state.books import Books


@dataclass(frozen=True)
class _Card:
    gpu: Gpu
    # In bytes, by UID: the grants on it, and the lasting use of the pods that are over theirs.
    grants: Mapping[str, int]
    uses: Mapping[str, int]

    def excess(self, uid: str) -> int:
        return self.uses[uid] - self.grants[uid] if uid in self.uses else 0

    @property
    def neighbours(self) -> list[str]:
        """A pod that is over its own grant lacks nothing."""
        return [uid for uid in self.grants if uid not in self.uses]

    def is_settled(self, going: Collection[str], staying: Container[str]) -> bool:
        """Whether no other offender has to go.

        What outsiders and those that must stay have taken counts only if evictions can make it up.
        """
        left = [uid for uid in self.uses if uid not in going and uid not in staying]
        if not (left and self.neighbours):
            return True
        # The real size, since what overcommit sells beyond it is not there to lend.
        free = self.gpu.memory_bytes - sum(n for uid, n in self.grants.items() if uid not in going)
        taken = min(it.lasting.outsiders_bytes for it in self.gpu.over_grant if it.lasting)
        taken += sum(self.excess(uid) for uid in self.uses if uid in staying)
        if taken <= free + sum(self.grants[uid] for uid in left):
            free -= taken
        return sum(map(self.excess, left)) <= free


def find_offender(books: Books, node: str, staying: Container[str] = ()) -> Plan | None:
    """The next pod to go from the node. `staying` are those whose eviction was refused."""
    ledger, inventory = books.ledger, books.ledger.placer.node(node).inventory
    pods = {
        uid: it
        for uid, it in ledger.promises_on(node).items()
        if it.state is State.BOUND and uid not in ledger.leaving
    }
    if inventory is None:
        return None
    cards = [_card(books, gpu, pods) for gpu in inventory.gpus if gpu.over_grant]
    for uid in _fewest(cards, pods, staying):
        return _for_a_neighbour(books, uid, cards, pods, staying)
    for uid, gpu in _over_anywhere(cards, pods) if inventory.evict_over_grant else ():
        if uid not in staying:
            return _plan(books, uid, f"on gpu-{gpu.minor} of a node that allows no excess")
    return None


def _card(books: Books, gpu: Gpu, pods: Mapping[str, Promise]) -> _Card:
    grants = {
        uid: share.memory_bytes
        for uid, promise in pods.items()
        for card, share in promise.footprint.shares
        if (its := books.ledger.gpu(promise.node, card)) and its.uuid == gpu.uuid
    }
    lasting = {it.pod_uid: it.lasting.pod_bytes for it in gpu.over_grant if it.lasting}
    # A grant of no bytes is the whole of a card of unknown size.
    return _Card(gpu, grants, {uid: n for uid, n in lasting.items() if 0 < grants.get(uid, 0) < n})


def _fewest(cards: list[_Card], pods: Mapping[str, Promise], staying: Container[str]) -> list[str]:
    """The largest excess goes first, and then whoever can be is spared."""

    def blame(uid: str) -> tuple[int, int, int]:
        return max(it.excess(uid) for it in cards), -pods[uid].priority, pods[uid].serial

    cards = [it for it in cards if not it.is_settled((), staying)]
    going = sorted({uid for it in cards for uid in it.uses if uid not in staying}, key=blame)
    for uid in list(going):
        others = set(going) - {uid}
        if all(it.is_settled(others, staying) for it in cards if uid in it.uses):
            going.remove(uid)
    return going[::-1]


def _for_a_neighbour(
    books: Books, uid: str, cards: list[_Card], pods: Mapping[str, Promise], staying: Container[str]
) -> Plan:
    short = (it for it in cards if uid in it.uses and not it.is_settled((), staying))
    card = max(short, key=lambda it: it.excess(uid))
    # Any of them may be the next to ask for memory, so the one with the most to lose is named.
    named = max(card.neighbours, key=lambda it: (card.grants[it], -pods[it].serial))
    used, granted = readable_bytes(card.uses[uid]), readable_bytes(card.grants[uid])
    detail = f"(it used at least {used} of gpu-{card.gpu.minor} on a grant of {granted})"
    return _plan(books, uid, detail, Neighbour(named, pods[named]))


def _over_anywhere(cards: list[_Card], pods: Container[str]) -> Iterator[tuple[str, Gpu]]:
    """Here each container counts alone. A share of a card in MPS mode is in no allocation."""
    for card in cards:
        for uid in (it.pod_uid for it in card.gpu.over_grant if _is_unwarranted(it)):
            if uid in card.grants or (card.gpu.mode is Mode.MPS and uid in pods):
                yield uid, card.gpu


def _is_unwarranted(excess: Excess) -> bool:
    return excess.lasting is not None and excess.lasting.pod_bytes > excess.limit_bytes


def _plan(books: Books, uid: str, detail: str, neighbour: Neighbour | None = None) -> Plan:
    promise = books.ledger.in_state(State.BOUND)[uid]
    victim = Victim(uid, promise, Reason.OVER_GRANT, books.teams.name_of(promise))
    return Plan(remedy=Remedy.BACKSTOP, victims=(victim,), neighbour=neighbour, detail=detail)
