"""Put back each pod that a trial has taken off the books and that the claimant can do without."""

from collections.abc import Collection, Mapping, Sequence

from gpuslice.domain.steps import Steps
from gpuslice.domain.victims import Candidate
from gpuslice.scheduling.pods import PendingPod
from gpuslice.scheduling.promise import Promise
from gpuslice.scheduling.room.obstacles import Obstacles
from gpuslice.scheduling.room.victims import Victims, price_of
from gpuslice.scheduling.state.books import Books
from gpuslice.scheduling.teams.team import Limit

Taken = tuple[Candidate, Mapping[str, Promise]]


def have_room(books: Books, promises: Collection[Promise], limits: Collection[Limit]) -> bool:
    """Whether these promises, which are in the ledger, can be kept beside all the others."""
    ledger, footprints = books.ledger, [it.footprint for it in promises]
    return books.teams.are_within(limits) and all(
        ledger.has_room_for(it) and ledger.has_host_for(it) and books.partitions.has_room_for(it)
        for it in footprints
    )


class Sparing:
    def __init__(
        self,
        books: Books,
        obstacles: Obstacles,
        pods: Mapping[str, PendingPod],
        members: Mapping[str, Promise],
        limits: Collection[Limit],
    ) -> None:
        """`members` has the place of each of the claimant's `pods` that has one."""
        self._books = books
        self._obstacles = obstacles
        self._limits = limits
        self._accounts = {limit.team for limit in limits}
        self._on_node: dict[str, dict[PendingPod, Promise]] = {}
        for uid, promise in members.items():
            self._on_node.setdefault(promise.node, {})[pods[uid]] = promise

    def victims(self, taken: Sequence[Taken], victims: Victims) -> Steps[list[Taken]]:
        """Those that are needed. No member is spared while the rest of its gang goes."""
        needed, ending = [], {victims.whole_gang(candidate) for candidate, _ in taken} - {None}
        for candidate, pods in sorted(taken, key=lambda it: price_of(it[0]), reverse=True):
            yield
            whole, gang = victims.whole_gang(candidate), self._books.roster.gang_of(candidate.uid)
            if (whole or gang not in ending) and self._spare(pods):
                ending.discard(whole)
            else:
                needed.append((candidate, pods))
        return needed

    def each(self, pods: Mapping[str, Promise]) -> Steps[dict[str, Promise]]:
        """Those that are needed. One that is nowhere near the claimant is not put back."""
        needed = {}
        for uid, promise in pods.items():
            yield
            accounts = self._books.teams.accounts_of(promise)
            near = promise.node in self._on_node or not self._accounts.isdisjoint(accounts)
            if near and not self._spare({uid: promise}):
                needed[uid] = promise
        return needed

    def _spare(self, pods: Mapping[str, Promise]) -> bool:
        nodes = self._on_node.keys() & {promise.node for promise in pods.values()}
        there = [(pod, it) for node in nodes for pod, it in self._on_node[node].items()]
        with self._books.ledger.what_if() as trial:
            for uid, promise in pods.items():
                self._books.ledger.put(uid, promise)
            if have_room(self._books, [it for _, it in there], self._limits) and all(
                self._obstacles.is_clear(pod, it.node, placed=True) for pod, it in there
            ):
                trial.commit()
        return trial.committed
