"""Find slices for the replacements of a whole gang, in room that is free while it runs.

A member with no slice, such as a Ray head, is in nobody's way, and a restart could lose its
state. So it stays.
"""

from collections import Counter
from collections.abc import Collection, Mapping

from msgspec.structs import replace

from gpuslice.domain.marks import Marks
from gpuslice.domain.names import MOVABLE
from gpuslice.domain.placement import SearchBudget
from gpuslice.domain.site import Site, site_of
from gpuslice.scheduling.gangs.domains import path_of, preferred_by, required_by
from gpuslice.scheduling.gangs.moved import heir_of
from gpuslice.scheduling.gangs.planner import GangPlanner, Task
from gpuslice.scheduling.plan import Protection
from gpuslice.scheduling.pods import PendingPod
from gpuslice.scheduling.promise import Promise, State
from gpuslice.scheduling.room.relocator import Relocator, replacement_spec
from gpuslice.scheduling.room.rules import why_not_moved
from gpuslice.scheduling.state.books import Books
from gpuslice.scheduling.state.roster import Gang, Shortfall

_STEPS_PER_MEMBER = 1_500


def movers_with(books: Books, uid: str) -> list[str]:
    """The bound pod, and those of its gang that move if it does."""
    holders = holders_of(books, gang) if (gang := books.roster.gang_of(uid)) else {}
    return sorted(holders) if uid in holders else [uid]


def holders_of(books: Books, gang: Gang) -> dict[str, Promise]:
    return {uid: it for uid, it in books.roster.placed(gang).items() if it.footprint.shares}


def why_gang_stays(books: Books, gang: Gang, now: float, *, asked: bool = False) -> str:
    """As a clause. Empty if all of it may move."""
    short, relocator = books.roster.shortfall(gang), Relocator(books)
    if not isinstance(short, Shortfall) or short.is_part_bound:
        return "its gang is not running whole"
    for uid in sorted(gang.members.keys() - gang.unbound.keys() | short.placed.keys()):
        promise = books.ledger.in_state(State.BOUND).get(uid)
        stays = bool(promise and not promise.footprint.shares and uid in short.placed)
        if promise and promise.footprint.shares and uid not in books.replicas.bound:
            return "no controller would replace a member of its gang"
        if not (stays or relocator.is_replaceable(uid)):
            return "a member of its gang is starting or leaving"
        # Its operator may restart one that stays, so its protections hold too.
        if why := why_not_moved(books, uid, now, asked=asked or stays):
            lacks = f'lacks the label {MOVABLE}: "true"'
            return f"a member of its gang {lacks if why is Protection.NO_CONSENT else why.value}"
    return ""


def keep_slices(
    books: Books,
    gang: Gang,
    barred: Collection[str] = (),
    to: Mapping[str, Site] | None = None,
    *,
    as_close: bool = False,
) -> dict[str, Promise]:
    """By the UID of each holder, or empty. They keep its topology, and are on none of its cards.

    With `as_close`, they may span no more of its preferred domains than it does now.
    """
    ledger, old = books.ledger, holders_of(books, gang)
    staying = (it for it in books.roster.placed(gang).items() if it[0] not in old)
    pods = {uid: _replacement(books, gang, uid, to[uid] if to else None) for uid in sorted(old)}
    task = Task(
        pods=[*pods.values()],
        needs=Counter(gang.members[uid].name for uid in pods),
        anchors=[(gang.members[uid], it.node) for uid, it in staying],
        topology_key=required_by(gang.stated),
        preferred=() if to else preferred_by(gang.stated),
        only={
            pod.uid: [it for it in [to[uid].node] if books.nodes.suits(it, pod.spec.rules)]
            for uid, pod in pods.items()
            if to
        },
        barred={
            *barred,
            *(node for uid in old if not to for node in books.replicas.unfit_nodes(uid)),
            # The old pod would be in the way until it had gone.
            *(it.node for uid, it in old.items() if gang.members[uid].apart),
        },
    )
    with ledger.what_if() as trial:
        for uid, promise in old.items():
            # Its team's max must hold for what it has afterwards.
            ledger.amend(uid, charged=False)
            ledger.close(f"the cards of {uid}", promise.node, site_of(promise.footprint).cards)
        seating = GangPlanner(books).plan(task, SearchBudget(_STEPS_PER_MEMBER * len(pods)))
        before = _spans(books, task, [it.node for it in old.values()])
        after = _spans(books, task, seating.nodes.values())
        if not seating.complete or (as_close and any(map(int.__gt__, after, before))):
            return {}
        for uid, pod in pods.items():
            held = ledger.in_state(State.HELD)[pod.uid]
            ledger.drop(pod.uid)
            ledger.put(pod.uid, replace(held, state=State.AWAITED, charged=False))
            ledger.drop(f"the cards of {uid}")
            ledger.put(uid, old[uid])
        trial.commit()
    return {uid: ledger.in_state(State.AWAITED)[pod.uid] for uid, pod in pods.items()}


def _replacement(books: Books, gang: Gang, uid: str, to: Site | None) -> PendingPod:
    spec = replace(
        replacement_spec(books, uid, to),
        membership=gang.members[uid],
        marks=Marks(workload=heir_of(gang)),
    )
    return PendingPod(spec, (0, 0, 0))


def _spans(books: Books, task: Task, nodes: Collection[str]) -> list[int]:
    """How many domains of each preferred level the nodes are in."""
    paths = {path_of(books.nodes, node, (task.topology_key, *task.preferred)) for node in nodes}
    return [len({it[: depth + 2] for it in paths}) for depth in range(len(task.preferred))]
