"""Which pods are in which gang, and how many more each gang needs."""

from collections import Counter
from collections.abc import Iterable, Iterator
from copy import copy
from dataclasses import dataclass, field
from itertools import filterfalse

from gpuslice.domain.gang import Holdup, Membership, PodGroup, Wait
from gpuslice.scheduling.pods import PendingPod
from gpuslice.scheduling.promise import Promise
from gpuslice.scheduling.state.ledger import Ledger


@dataclass(eq=False)
class Gang:
    # More than one where gangs are joined. Each has its own minimum.
    names: frozenset[str]
    # By UID. Those that are terminating or gated are not members.
    members: dict[str, Membership] = field(default_factory=dict)
    stated: Counter[Membership] = field(default_factory=Counter)
    # The members that the watch has not shown bound.
    unbound: dict[str, PendingPod] = field(default_factory=dict)
    holdup: Holdup | None = None
    # The ledger's `room_version` when it was last planned. Any other change sets this to -1.
    planned_at: int = -1
    failed_turns: int = 0
    rests_until: float = 0.0
    # Since when it has had its members and no room.
    short_since: float | None = None
    part_bound_since: float | None = None
    # Whether those two have been set before. The first time, they go back to what its pods show.
    clocked: bool = False
    # The nodes on which a member was planned, and that kube-scheduler then did not offer.
    declined: set[str] = field(default_factory=set)
    # By UID: the room that is kept for members while other pods leave it.
    nominees: dict[str, Promise] = field(default_factory=dict)
    # If those pods are left to end by themselves: until when.
    reserved_until: float | None = None
    # Whether pods have gone for its next turn, and until when no more do, since that was in vain.
    has_evicted: bool = False
    evicts_after: float = 0.0

    def __str__(self) -> str:
        return " and ".join(sorted(self.names))

    @property
    def first(self) -> PendingPod:
        """The unbound member by which it stands in line."""
        return next(iter(self.unbound.values()))

    @property
    def may_be_part_bound(self) -> bool:
        """Without a look at each member."""
        unsure = self.planned_at < 0 or self.holdup == Holdup(Wait.TURN)
        some_bound = len(self.unbound) < len(self.members)
        return self.part_bound_since is not None or (unsure and some_bound)

    @property
    def reserved(self) -> bool:
        return self.reserved_until is not None

    @property
    def topology_key(self) -> str:
        return max((each.topology_key for each in self.stated), default="")


@dataclass(frozen=True)
class Shortfall:
    """What a gang still has to place."""

    gang: Gang
    # By the name of the gang, or of each joined one. Empty once it has its minimum.
    needs: Counter[str]
    minimum: int
    # By rank.
    waiting: list[PendingPod]
    # Those that are bound or being bound, and not about to be evicted.
    placed: dict[str, Promise]

    @property
    def holds_cards(self) -> bool:
        return any(promise.footprint.shares for promise in self.placed.values())

    @property
    def is_part_bound(self) -> bool:
        return bool(self.needs) and self.holds_cards

    @property
    def absent(self) -> int:
        """How many of the members that it needs do not exist."""
        present = Counter(self.gang.members[pod.uid].name for pod in self.waiting)
        return (self.needs - present).total()


class Roster:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._gangs: dict[frozenset[str], Gang] = {}
        self._gang_of: dict[str, Gang] = {}
        # Those that have unbound members.
        self.waiting: dict[Gang, None] = {}
        # By the UID of a member that is gone, and whose room is kept for its replacement.
        self.vacancies: dict[str, Gang] = {}
        # By API group, and NAMESPACE/NAME.
        self._pod_groups: dict[tuple[str, str], PodGroup | str] = {}
        # They count towards the minimum, or a Job's last pods would never start.
        self._succeeded: dict[str, tuple[str, str]] = {}
        self._succeeded_by_controller = Counter[tuple[str, str]]()

    def fork(self, ledger: Ledger) -> "Roster":
        """The gangs themselves are shared, so read a gang's members within one step."""
        other = copy(self)
        other._ledger, other._gang_of = ledger, self._gang_of.copy()
        other.vacancies = self.vacancies.copy()
        return other

    def __iter__(self) -> Iterator[Gang]:
        return iter(self._gangs.values())

    def gang_of(self, uid: str) -> Gang | None:
        return self._gang_of.get(uid)

    def join(self, uid: str, membership: Membership, unbound: PendingPod | None) -> Gang:
        """The pod must be in no other gang."""
        names = self.names_of(membership)
        if names not in self._gangs:
            self._gangs[names] = Gang(names)
        gang = self._gang_of[uid] = self._gangs[names]
        if uid not in gang.members:
            gang.members[uid] = membership
            gang.stated[membership] += 1
            gang.planned_at = -1
        if unbound:
            gang.unbound[uid], self.waiting[gang] = unbound, None
        else:
            self._no_longer_waits(gang, uid)
        return gang

    def leave(self, uid: str) -> None:
        if gang := self._gang_of.pop(uid, None):
            gang.stated -= Counter([gang.members.pop(uid)])
            gang.planned_at = -1
            self._no_longer_waits(gang, uid)
            if not gang.members:
                del self._gangs[gang.names]

    def set_pod_group(self, api_group: str, name: str, group: PodGroup | str | None) -> list[str]:
        """Text says why it cannot be read. Returns the pods that now belong to another gang."""
        if self._pod_groups.get((api_group, name)) == group:
            return []
        if group is None:
            del self._pod_groups[api_group, name]
        else:
            self._pod_groups[api_group, name] = group
        return [
            uid
            for gang in self._changed(name)
            for uid, membership in gang.members.items()
            if self.names_of(membership) != gang.names
        ]

    def set_succeeded(self, uid: str, membership: Membership | None) -> None:
        if old := self._succeeded.pop(uid, None):
            self._succeeded_by_controller[old] -= 1
            if not self._succeeded_by_controller[old]:
                del self._succeeded_by_controller[old]
        if membership:
            self._succeeded[uid] = membership.name, membership.controller
            self._succeeded_by_controller[self._succeeded[uid]] += 1
            self._changed(membership.name)

    def has_succeeded(self, uid: str) -> bool:
        return uid in self._succeeded

    def minimums(self, gang: Gang) -> dict[str, int] | Holdup:
        """Where members disagree, the largest counts."""
        minimums = dict.fromkeys(gang.names, 0)
        for each in gang.stated:
            group = each.error or self._pod_groups.get((each.api_group, each.name))
            if each.minimum:
                minimum = each.minimum
            elif isinstance(group, PodGroup):
                minimum = group.minimum
            elif group:
                return Holdup(Wait.UNREADABLE, group)
            else:
                return Holdup(Wait.POD_GROUP, f"PodGroup {each.name} of {each.api_group}")
            minimums[each.name] = max(minimums[each.name], minimum, 1)
        if empty := [name for name, minimum in minimums.items() if not minimum]:
            return Holdup(Wait.POD_GROUP, f"pod of the joined gang {min(empty)}")
        return minimums

    def lacks_members(self, gang: Gang) -> Holdup | None:
        """A check that costs the same for a gang of any size, as it is made for each new member."""
        minimums = self.minimums(gang)
        if isinstance(minimums, Holdup):
            return minimums
        least = sum(minimums.values())
        enough = len(gang.members) + self._done(gang, running=True).total() >= least
        return None if enough else Holdup(Wait.MEMBERS, str(least))

    def shortfall(self, gang: Gang) -> Shortfall | Holdup:
        minimums = self.minimums(gang)
        if isinstance(minimums, Holdup):
            return minimums
        placed = self.placed(gang)
        needs = Counter(minimums) - Counter(gang.members[uid].name for uid in placed)
        needs -= self._done(gang, running=bool(placed))
        waiting = [pod for uid, pod in gang.unbound.items() if uid not in placed]
        waiting.sort(key=lambda pod: pod.rank)
        return Shortfall(gang, needs, sum(minimums.values()), waiting, placed)

    def placed(self, gang: Gang) -> dict[str, Promise]:
        staying = filterfalse(self._ledger.leaving.__contains__, gang.members)
        uids = filter(self._ledger.may_be_bound, staying)
        return {uid: promise for uid in uids if (promise := self._ledger.get(uid))}

    def beyond_minimum(self, gang: Gang, placed: Iterable[str]) -> Counter[str]:
        """How many of these members it can lose, by the name of the gang or of each joined one."""
        minimums = self.minimums(gang)
        if isinstance(minimums, Holdup):
            return Counter()
        has = Counter(gang.members[uid].name for uid in placed)
        return has & (has + self._done(gang, running=True) - Counter(minimums))

    def _done(self, gang: Gang, *, running: bool) -> Counter[str]:
        """Pods with no controller may be left from an earlier run of the same name."""
        done = Counter[str]()
        for name, controller in {(each.name, each.controller) for each in gang.stated}:
            if controller or running:
                done[name] += self._succeeded_by_controller[name, controller]
        return done

    def names_of(self, membership: Membership) -> frozenset[str]:
        group = self._pod_groups.get((membership.api_group, membership.name))
        joined = membership.joined or (isinstance(group, PodGroup) and group.joined)
        return joined or frozenset([membership.name])

    def _changed(self, name: str) -> Iterable[Gang]:
        gangs = [gang for gang in self._gangs.values() if name in gang.names]
        for gang in gangs:
            gang.planned_at = -1
        return gangs

    def _no_longer_waits(self, gang: Gang, uid: str) -> None:
        gang.unbound.pop(uid, None)
        if not gang.unbound:
            self.waiting.pop(gang, None)
            gang.holdup = gang.short_since = gang.part_bound_since = None
