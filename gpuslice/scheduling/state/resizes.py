"""Change what a bound pod holds. Growth is booked before it is recorded, as a Binding's slices are.

Invariant: `book` takes no card past its capacity, no room that is kept, and no team past a limit.
"""

from collections.abc import Mapping

from msgspec.structs import replace

from gpuslice.domain.footprint import Footprint
from gpuslice.domain.inventory import Share
from gpuslice.domain.quantity import readable_bytes
from gpuslice.scheduling.promise import State
from gpuslice.scheduling.state.books import Books


class Resizes:
    def __init__(self, books: Books) -> None:
        self._ledger, self._teams = books.ledger, books.teams
        self._bound = books.ledger.in_state(State.BOUND)
        # By UID: what a pod held before a growth that its record does not show yet.
        self._before: dict[str, Footprint] = {}

    def objection(self, uid: str, shares: Mapping[str, Share]) -> str:
        """Why the pod cannot hold these in place of its own."""
        promise = self._bound.get(uid)
        if promise is None or uid in self._ledger.leaving:
            return "the pod is not running, or is about to stop"
        held = dict(promise.footprint.shares)
        more = {card: share.peak(held[card]) - held[card] for card, share in shares.items()}
        more = {card: it for card, it in more.items() if it.core or it.memory_bytes}
        if not more:
            return ""
        node = self._ledger.placer.node(promise.node)
        if node.allocation_fault or not more.keys() <= {it.uuid for it in node.gpus}:
            return f"what the cards of node {node.name} have free is not known"
        lacks = (self._lack(uid, node.name, *each) for each in more.items())
        return next(filter(None, lacks), "") or self._over_a_limit(uid, shares)

    def book(self, uid: str, shares: Mapping[str, Share]) -> str:
        """Returns the objection. With none, write the record, and tell `settle` how that ended."""
        if not (objection := self.objection(uid, shares)):
            self._before.setdefault(uid, self._bound[uid].footprint)
            self._grow(uid, shares)
        return objection

    def settle(self, uid: str, shown: Footprint | None) -> None:
        """`shown` is from a version of the pod after which no earlier write can land."""
        before, promise = self._before.pop(uid, None), self._bound.get(uid)
        if promise is None:
            return
        known = promise.footprint
        if shown and not shown.fault and shown.revision > known.revision:
            known = replace(known, shares=shown.shares, revision=shown.revision)
        elif before and before.revision == known.revision:
            known = replace(known, shares=before.shares)
        self._ledger.amend(uid, footprint=known)

    def _grow(self, uid: str, shares: Mapping[str, Share]) -> None:
        footprint = self._bound[uid].footprint
        larger = tuple((card, it.peak(shares.get(card, it))) for card, it in footprint.shares)
        self._ledger.amend(uid, footprint=replace(footprint, shares=larger))

    def _lack(self, uid: str, name: str, card: str, more: Share) -> str:
        node = self._ledger.placer.node(name)
        index, gpu = next(it for it in enumerate(node.gpus) if it[1].uuid == card)
        where, free = f"gpu-{gpu.minor} of node {name}", node.free(index)
        if not gpu.in_service:
            return f"{where} is out of service ({gpu.note or gpu.mode})"
        if more.core > max(free.core, 0):
            return f"{where} has {max(free.core, 0)}% of its compute free"
        # What it uses beyond its grant becomes a part of that.
        own = sum(it.excess_bytes for it in gpu.over_grant if it.pod_uid == uid)
        held = dict(self._bound[uid].footprint.shares)[card].memory_bytes
        room = max(min(free.memory_bytes + own, gpu.memory_bytes - held), 0)
        if more.memory_bytes <= room:
            return ""
        others = gpu.unmanaged_bytes - own
        beside = f", beside {readable_bytes(others)} that is in use beyond grants" * (others > 0)
        return f"{where} has {readable_bytes(room) if room else 'no memory'} free{beside}"

    def _over_a_limit(self, uid: str, shares: Mapping[str, Share]) -> str:
        teams, promise = self._teams, self._bound[uid]
        if (team := teams.of(promise)) is None:
            return ""
        was = teams.charge_of(team, promise.footprint)
        with self._ledger.what_if():
            self._grow(uid, shares)
            grown = self._bound[uid]
            cost, limits = teams.charge_of(team, grown.footprint), teams.drawn_on([grown])
            drawn = (it for it in limits if not it.unit or cost.get(it.unit) != was.get(it.unit))
            passed = min((it for it in drawn if not teams.are_within([it])), key=str, default=None)
        if passed is None or passed.is_max:
            return f"{passed.team} would pass its max ({passed})" if passed else ""
        return f"a pod that is not preemptible must fit inside {passed.team}'s min ({passed})"
