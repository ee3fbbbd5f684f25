"""Which pods are in which gang, and how many more each gang needs."""

from collections import Counter
from collections.abc import Iterable, Iterator
from copy import copy
from dataclasses import dataclass, field
from itertools import chain

from gpuslice.domain.gang import Holdup, Membership, PodGroup, Wait
from gpuslice.domain.gang_terms import Owner, lacking
from gpuslice.domain.gang_unit import OwnerKey, OwnerKind
from gpuslice.scheduling.pods import BY_RANK, PendingPod
from gpuslice.scheduling.promise import Promise
from gpuslice.scheduling.state.gang_sources import GangKey, GangSources, Minimum
from gpuslice.scheduling.state.ledger import Ledger
from gpuslice.scheduling.state.losses import Losses
from gpuslice.scheduling.state.run import Run
from gpuslice.scheduling.state.succeeded import Succeeded


@dataclass(eq=False)
class Gang:
    key: GangKey
    # By UID. Those that are terminating or gated are not members.
    members: dict[str, Membership] = field(default_factory=dict)
    stated: Counter[Membership] = field(default_factory=Counter)
    # The members that the watch has not shown bound.
    unbound: dict[str, PendingPod] = field(default_factory=dict)
    run: Run = field(default_factory=Run)
    holdup: Holdup | None = None
    # By name, as last worked out. None once a member, a PodGroup or an owner has changed.
    minimums: dict[str, Minimum] | Holdup | None = None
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
    def names(self) -> frozenset[str]:
        """More than one where gangs are joined. Each has its own minimum."""
        return self.key.names

    @property
    def rolls_out(self) -> bool:
        return len({it.unit.revision for it in self.stated} - {""}) > 1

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
    # By `Membership.name`. Empty once it has its minimum.
    needs: Counter[str]
    minimum: int
    # By rank.
    waiting: list[PendingPod]
    # Those that are bound or being bound, and not about to be evicted.
    placed: dict[str, Promise]
    # What a running gang lacks besides. Those pods may never be made, so the others do not wait.
    missing: Counter[str] = field(default_factory=Counter)
    # Whether it is growing to a minimum for which too few members exist.
    outgrown: bool = False

    @property
    def needed(self) -> list[PendingPod]:
        """The first waiting members that make up the minimum, or the next one beyond it."""
        return self.waiting[: self.needs.total() or 1]

    @property
    def holds_cards(self) -> bool:
        return any(promise.footprint.shares for promise in self.placed.values())

    @property
    def is_part_bound(self) -> bool:
        return bool(self.needs or self.missing) and self.holds_cards

    @property
    def may_be_released(self) -> bool:
        """Only if starting afresh would make it whole."""
        return self.is_part_bound and not (self.missing or self.outgrown or self.gang.rolls_out)

    @property
    def absent(self) -> int:
        """How many of the members that it needs do not exist."""
        present = Counter(self.gang.members[pod.uid].name for pod in self.waiting)
        return (self.needs - present).total()


class Roster:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._gangs: dict[GangKey, Gang] = {}
        self._gang_of: dict[str, Gang] = {}
        # Those that have unbound members.
        self.waiting: dict[Gang, None] = {}
        # By the UID of a member that is gone, and whose room is kept for its replacement.
        self.vacancies: dict[str, Gang] = {}
        # By UID: bound members that a controller will replace, while they terminate.
        self.departing: dict[str, Gang] = {}
        self._sources = GangSources()
        self.losses = Losses(self._sources)
        self._succeeded = Succeeded(self._sources)
        # How many members each owner has.
        self._owners = Counter[OwnerKey]()
        # Grows whenever a gang's minimum, or what counts towards it, may have changed.
        self.version = 0

    def fork(self, ledger: Ledger) -> "Roster":
        """The gangs themselves are shared, so read a gang's members within one step."""
        other = copy(self)
        other._ledger, other._gang_of = ledger, self._gang_of.copy()
        other.vacancies, other.departing = self.vacancies.copy(), self.departing.copy()
        return other

    def __iter__(self) -> Iterator[Gang]:
        return iter(self._gangs.values())

    def gang_of(self, uid: str) -> Gang | None:
        return self._gang_of.get(uid)

    def gang_at(self, key: GangKey) -> Gang:
        """One that has lost all its members lives on in the room that it left."""
        lost = chain(self.vacancies.values(), self.departing.values())
        return self._gangs.get(key) or next((it for it in lost if it.key == key), None) or Gang(key)

    @property
    def owners(self) -> set[OwnerKey]:
        """Those of its members, and of the lost ones."""
        lost = (it.unit.owner for it in self.losses.members.values())
        return {*self._owners, *filter(None, lost)}

    def resolve(self, membership: Membership) -> Membership:
        return self._sources.resolve(membership)

    def join(
        self, uid: str, membership: Membership, unbound: PendingPod | None, terms: str | None = None
    ) -> Gang:
        """The pod must be in no other gang. `terms` are those that its Binding recorded."""
        key = self._sources.key_of(membership)
        gang = self._gang_of[uid] = self._gangs[key] = self.gang_at(key)
        if uid not in gang.members:
            if self.departing.pop(uid, None):  # It has only left to join anew.
                self.losses.members.pop(uid, None)
            gang.members[uid] = membership
            gang.stated[membership] += 1
            self._owners.update(_owners_of(membership))
            self.changed(gang)
        if unbound:
            gang.unbound[uid], self.waiting[gang] = unbound, None
        else:
            self._note_bound(gang, uid, terms)
        return gang

    def leave(self, uid: str) -> None:
        if gang := self._gang_of.pop(uid, None):
            gang.stated -= Counter([membership := gang.members.pop(uid)])
            for owner in _owners_of(membership):
                self._owners[owner] -= 1
                if not self._owners[owner]:
                    del self._owners[owner]
            self.changed(gang)
            self._no_longer_waits(gang, uid)
            if uid in gang.run.holders:
                del gang.run.holders[uid]
                gang.run = gang.run if gang.run.holders else Run()
            if not gang.members:
                del self._gangs[gang.key]

    def set_pod_group(self, api_group: str, name: str, group: PodGroup | str | None) -> list[str]:
        """Text says why it cannot be read. Returns the pods that have to join anew."""
        groups, key = self._sources.pod_groups, (api_group.partition("/")[0], name)
        old = groups.pop(key, None)
        if group is not None:
            groups[key] = group
        if old == group:
            return []
        resized = (
            isinstance(old, PodGroup)
            and isinstance(group, PodGroup)
            and (old.minimum, old.roles) != (group.minimum, group.roles)
        )
        return self._review(self._named(name), resized=resized)

    def set_owner(self, key: OwnerKey, owner: Owner | str | None) -> list[str]:
        """As `set_pod_group`."""
        old = self._sources.owners.pop(key, None)
        if owner is not None:
            self._sources.owners[key] = owner
        if old == owner or key not in self._owners:
            return []
        resized = isinstance(old, Owner) and isinstance(owner, Owner) and old.sizes != owner.sizes
        gangs = (it for it in self if any(key in _owners_of(each) for each in it.stated))
        return self._review(gangs, resized=resized)

    def set_unlisted(self, kinds: Iterable[OwnerKind]) -> None:
        self._sources.unlisted = set(kinds)
        for gang in self:
            self.changed(gang)

    def set_succeeded(self, uid: str, membership: Membership | None) -> None:
        old = self._succeeded.set(uid, membership)
        self.version += old != membership
        if membership:
            for gang in self._named(membership.gang):
                gang.planned_at = -1
        elif old and (its := self._gangs.get(self._sources.key_of(old))) and its.run.holders:
            its.run.cleaned_up[self.resolve(old)] += 1

    def changed(self, gang: Gang) -> None:
        """Its members or its terms have, so all that was worked out from them is void."""
        gang.planned_at, gang.minimums = -1, None
        self.version += 1

    def has_succeeded(self, uid: str) -> bool:
        return uid in self._succeeded

    def lacks_members(self, gang: Gang) -> Holdup | None:
        """A check that costs the same for a gang of any size, as it is made for each new member."""
        minimums = self._minimums(gang)
        if isinstance(minimums, Holdup):
            return minimums
        least = _total(minimums)
        done = self._succeeded.of_this_run(gang.key, gang.stated, {}, running=True).total()
        enough = len(gang.members) + done + self._earlier_steps(gang, least) >= least
        return (
            None
            if enough or gang.run.holders or gang.rolls_out
            else Holdup(Wait.MEMBERS, str(least))
        )

    def shortfall(self, gang: Gang) -> Shortfall | Holdup:
        minimums = self._minimums(gang)
        if isinstance(minimums, Holdup):
            return minimums
        placed, members, least = self.placed(gang), gang.members, _total(minimums)
        waiting = [pod for uid, pod in gang.unbound.items() if uid not in placed]
        waiting.sort(key=BY_RANK)
        names = [members[pod.uid].name for pod in waiting]
        runs = not placed.keys().isdisjoint(gang.run.holders) or bool(placed and gang.rolls_out)
        has = self._succeeded.of_this_run(
            gang.key, gang.stated, gang.run.cleaned_up, running=bool(placed)
        )
        if not has and not placed and len(gang.stated) == len(minimums) == 1:
            ((_, roles),) = minimums.values()
            if not roles and len(waiting) >= least:  # Most gangs that wait, and ask all the time.
                return Shortfall(gang, Counter({names[0]: least}), least, waiting, placed)
        has += Counter(members[uid].name for uid in placed)
        outgrown = False
        if runs and (owed := self._owed(gang, least)) < least:
            outgrown = has.total() + len(waiting) < least
            least, needs = owed, lacking(min(gang.names), owed, Counter(), has, names)
        else:
            needs = Counter[str]()
            for name, (total, roles) in minimums.items():
                own = Counter({it: n for it, n in has.items() if _is_of(name, it)})
                needs += lacking(name, total, roles, own, (it for it in names if _is_of(name, it)))
        missing = needs - Counter(names)
        made_up = Counter(list(missing.elements())[: self._earlier_steps(gang, least)])
        needs, missing = needs - made_up, missing - made_up if runs else Counter()
        return Shortfall(gang, needs - missing, least, waiting, placed, missing, outgrown)

    def placed(self, gang: Gang) -> dict[str, Promise]:
        promises = zip(gang.members, map(self._ledger.get, gang.members), strict=True)
        return {uid: it for uid, it in promises if it and it.may_be_bound and it.leaves_by is None}

    def beyond_minimum(self, gang: Gang, placed: Iterable[str]) -> Counter[str]:
        """How many of these members it can lose, by `Membership.name`."""
        minimums, spare = self._minimums(gang), Counter[str]()
        if isinstance(minimums, Holdup):
            return spare
        live = Counter(gang.members[uid].name for uid in placed)
        has = live + self._succeeded.of_this_run(gang.key, gang.stated, {}, running=True)
        for name, (total, roles) in minimums.items():
            own = sorted(it for it in has if _is_of(name, it))
            left = sum(map(has.__getitem__, own)) - total
            for role in own:
                spare[role] = max(min(live[role], has[role] - roles[role], left), 0)
                left -= spare[role]
        return +spare

    def terms(self, gang: Gang) -> str:
        """For a member's Binding to record. Empty while the gang grows to a new minimum."""
        minimums = self._minimums(gang)
        if isinstance(minimums, Holdup):
            return ""
        least = _total(minimums)
        grows = gang.run.holders and self._owed(gang, least) < least
        return "" if grows else self._terms(gang, least)

    def key_of(self, membership: Membership) -> GangKey:
        return self._sources.key_of(membership)

    def _minimums(self, gang: Gang) -> dict[str, Minimum] | Holdup:
        if gang.minimums is None:
            gang.minimums = self._sources.minimums(gang.names, gang.stated)
        return gang.minimums

    def _terms(self, gang: Gang, least: int) -> str:
        return f"{least}/{self._sources.edition(gang.stated)}"

    def _owed(self, gang: Gang, least: int) -> int:
        """The minimum of a running gang. To ask for more than it has had is growth."""
        run = gang.run
        if run.reached >= least or self._terms(gang, least) in run.holders.values():
            return least
        return run.reached

    def _note_bound(self, gang: Gang, uid: str, terms: str | None) -> None:
        run, member, promise = gang.run, gang.members[uid], self._ledger.get(uid)
        if promise and promise.footprint.shares and uid not in run.holders:
            if terms is None and uid in gang.unbound:
                planned = gang.unbound[uid].gang_terms
                terms = self.terms(gang) if planned is None else planned
            elif terms is None and not member.whole:  # Bound by a release that recorded none.
                run.reached = max(run.reached, member.minimum)
            if not run.holders:  # It runs from now on, so what it lacks may be growth.
                gang.planned_at = -1
            run.holders[uid], run.evicted = terms, False
        elif terms == "" and uid in run.holders:
            run.holders[uid] = terms
        self._no_longer_waits(gang, uid)
        run.reached = max(run.reached, len(gang.members) - len(gang.unbound))

    def _earlier_steps(self, gang: Gang, least: int) -> int:
        """They make up only for the members that no live owner is about to make."""
        steps = self._succeeded.of_earlier_steps(gang.key, gang.stated, least)
        return steps and max(min(steps, least - self._sources.expected(gang.stated)), 0)

    def _named(self, name: str) -> list[Gang]:
        return [gang for gang in self if name in gang.names]

    def _review(self, gangs: Iterable[Gang], *, resized: bool) -> list[str]:
        sources, moved = self._sources, list[str]()
        for gang in gangs:
            self.changed(gang)
            if resized:
                gang.run.reached = len(gang.members) - len(gang.unbound)
                gang.run.holders = dict.fromkeys(gang.run.holders, "")
            stale = {
                it
                for it in gang.stated
                if (sources.resolve(it), sources.key_of(it)) != (it, gang.key)
            }
            moved += [uid for uid, it in gang.members.items() if it in stale] if stale else []
        return moved

    def _no_longer_waits(self, gang: Gang, uid: str) -> None:
        gang.unbound.pop(uid, None)
        if not gang.unbound:
            self.waiting.pop(gang, None)
            gang.holdup = gang.short_since = gang.part_bound_since = None


def _owners_of(member: Membership) -> set[OwnerKey]:
    return {it for it in (member.unit.owner, member.unit.job) if it}


def _total(minimums: dict[str, Minimum]) -> int:
    return sum(it.total for it in minimums.values())


def _is_of(gang: str, name: str) -> bool:
    return name.partition("#")[0] == gang
