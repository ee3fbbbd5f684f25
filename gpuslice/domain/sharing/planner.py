"""Which partitions to make for the pods that wait.

Pods are taken by priority and then smallest first, which runs the most of them. A pod is accepted
on a node if it and those accepted before it can be packed there in any way, so an early choice of
card never shuts a later pod out. Among nodes it takes the one that changes least.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from gpuslice.domain.sharing.annotations import allows
from gpuslice.domain.sharing.geometry import Layout, Shape, arrange, count
from gpuslice.domain.sharing.profiles import gigabytes

# For one attempt to pack one node. Running out counts as not fitting.
_MAX_STEPS = 2_000

_Need = tuple[str, ...]
# Cards taken from the slice pool, free partitions destroyed, and partitions made.
_Cost = tuple[int, int, int]


@dataclass(frozen=True, kw_only=True)
class Card:
    shape: Shape
    used: Layout = frozenset()
    free: Counter[str] = field(default_factory=Counter)
    # Its free partitions can be given out, but none can be made or destroyed.
    locked: bool = False


@dataclass(frozen=True, kw_only=True)
class Site:
    partitioning: str
    cards: tuple[Card, ...]


@dataclass(frozen=True, kw_only=True)
class Waiting:
    key: str
    priority: int = 0
    # A profile for each partition that the pod needs.
    need: _Need


@dataclass(frozen=True, kw_only=True)
class SitePlan:
    pods: tuple[str, ...]
    # By index, all that each card should have. Only cards that serve one of `pods` are listed.
    cards: Mapping[int, Counter[str]]


def plan_partitions(
    sites: Mapping[str, Site],
    pods: Sequence[Waiting],
    may_run: Callable[[str, str, Sequence[str]], bool],
    most: int | None = None,
) -> dict[str, SitePlan]:
    """`may_run(pod, node, others)`: whether all else lets the pod join `others` on the node.

    It stops once it has planned for `most` pods.
    """
    accepted = 0
    drafts = {name: _Draft(site) for name, site in sorted(sites.items())}
    for pod in sorted(pods, key=lambda pod: (-pod.priority, sum(map(gigabytes, pod.need)))):
        costs = {name: cost for name, draft in drafts.items() if (cost := draft.cost(pod.need))}
        for name in sorted(costs, key=costs.__getitem__):
            if may_run(pod.key, name, drafts[name].pods):
                drafts[name].accept(pod)
                accepted += 1
                break
        if accepted == most:
            break
    return {name: draft.plan() for name, draft in drafts.items() if draft.pods}


class _Load:
    """A card, and the partitions that waiting pods would take on it."""

    def __init__(self, card: Card, taken: _Need = ()) -> None:
        self.card = card
        self.taken = taken
        self._next: dict[str, _Load] = {}

    def adding(self, profile: str) -> "_Load":
        if profile not in self._next:
            self._next[profile] = _Load(self.card, (*self.taken, profile))
        return self._next[profile]

    @cached_property
    def outcome(self) -> Counter[str] | None:
        """All that the card would have, with every free partition that can stay."""
        card, taken = self.card, Counter(self.taken)
        if taken <= card.free:
            return count(card.used) + card.free
        total = count(card.used) + taken
        if card.locked or arrange(card.shape, total, card.used) is None:
            return None
        for profile in sorted((card.free - taken).elements(), key=gigabytes):
            if arrange(card.shape, total + Counter([profile]), card.used) is not None:
                total[profile] += 1
        return total

    @cached_property
    def cost(self) -> _Cost:
        before, after = count(self.card.used) + self.card.free, self.outcome or Counter()
        return int(bool(after) and not before), (before - after).total(), (after - before).total()

    @cached_property
    def likeness(self) -> object:
        card = self.card
        return card.shape, card.used, frozenset(card.free.items()), card.locked, self.taken


def _rise(before: Sequence[_Load], after: Sequence[_Load]) -> _Cost:
    cards, destroyed, made = (
        sum(load.cost[part] for load in after) - sum(load.cost[part] for load in before)
        for part in range(3)
    )
    return cards, destroyed, made


class _Draft:
    """One node's plan so far."""

    def __init__(self, site: Site) -> None:
        self.pods: list[str] = []
        self._partitioning = site.partitioning
        self._loads = self._empty = tuple(map(_Load, site.cards))
        self._attempts: dict[_Need, tuple[tuple[_Load, ...], _Cost] | None] = {}
        self._steps = 0

    def cost(self, need: _Need) -> _Cost | None:
        if need not in self._attempts:
            loads = self._attempt(need)
            self._attempts[need] = (loads, _rise(self._loads, loads)) if loads else None
        attempt = self._attempts[need]
        return attempt[1] if attempt else None

    def accept(self, pod: Waiting) -> None:
        if attempt := self._attempts[pod.need]:
            self.pods.append(pod.key)
            self._loads = attempt[0]
            # What did not fit will not fit now.
            self._attempts = {need: None for need, found in self._attempts.items() if not found}

    def plan(self) -> SitePlan:
        loads = enumerate(self._loads)
        cards = {index: load.outcome for index, load in loads if load.taken and load.outcome}
        return SitePlan(pods=tuple(self.pods), cards=cards)

    def _attempt(self, need: _Need) -> tuple[_Load, ...] | None:
        if not all(allows(self._partitioning, profile) for profile in need):
            return None
        added = self._search(self._loads, need)
        if added and _rise(self._loads, added)[:2] <= (0, 0):
            return added
        everything = (*need, *(profile for load in self._loads for profile in load.taken))
        found = filter(None, (added, self._search(self._empty, everything)))
        return min(found, key=lambda loads: _rise(self._loads, loads), default=None)

    def _search(self, loads: tuple[_Load, ...], need: _Need) -> tuple[_Load, ...] | None:
        self._steps = _MAX_STEPS
        return self._pack(loads, sorted(need, key=lambda name: (-gigabytes(name), name)), set())

    def _pack(
        self, loads: tuple[_Load, ...], rest: Sequence[str], dead_ends: set[object]
    ) -> tuple[_Load, ...] | None:
        if not rest:
            return loads
        # Swapping the contents of two like cards leads nowhere new.
        state = frozenset(Counter(load.likeness for load in loads).items())
        self._steps -= 1
        if self._steps < 0 or state in dead_ends:
            return None
        options = [
            (_rise([load], [fuller]), index, fuller)
            for index, load in enumerate(loads)
            if (fuller := load.adding(rest[0])).outcome is not None
        ]
        for _, index, fuller in sorted(options):
            if done := self._pack(
                (*loads[:index], fuller, *loads[index + 1 :]), rest[1:], dead_ends
            ):
                return done
        dead_ends.add(state)
        return None
