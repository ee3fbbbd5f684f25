"""The rule by which an opportunistic pod goes when an owner lacks compute.

The agent names both pods, and the books must bear that out. So a Device reaches no pod but an
opportunistic one of its own node.
"""

from collections.abc import Container

from gpuslice.domain.reasons import Reason
from gpuslice.scheduling.plan import Neighbour, Plan, Remedy, Victim
from gpuslice.scheduling.promise import Promise, State
from gpuslice.scheduling.state.books import Books


def find_yielder(books: Books, node: str, staying: Container[str] = ()) -> Plan | None:
    """The next pod to go from the node. `staying` are those whose eviction was refused."""

    def running(uid: str) -> Promise | None:
        promise = books.ledger.promises_on(node).get(uid)
        is_running = promise and promise.state is State.BOUND and uid not in books.ledger.leaving
        return promise if is_running else None

    for uid, use in books.measurements.on(node).items():
        guest, owner = running(uid), running(use.yields_to)
        if not (guest and owner and guest.marks.spare_core) or uid in staying:
            continue
        if dict(guest.footprint.shares).keys() & dict(owner.footprint.shares):
            victim = Victim(uid, guest, Reason.YIELDED, books.teams.name_of(guest))
            neighbour = Neighbour(use.yields_to, owner)
            return Plan(remedy=Remedy.BACKSTOP, victims=(victim,), neighbour=neighbour)
    return None
