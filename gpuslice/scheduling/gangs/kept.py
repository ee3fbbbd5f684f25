"""Room that is kept for a gang outside its turn: nominations, and what its gone members left.

A member's room is kept while the rest of its gang runs without it, or while its owner makes the
whole gang again.
"""

from collections.abc import Collection, Iterable, Mapping

from gpuslice.domain.gang import Membership
from gpuslice.domain.gang_unit import Unit
from gpuslice.domain.kept_room import KeptMember
from gpuslice.scheduling.promise import Promise, State
from gpuslice.scheduling.state.books import Books
from gpuslice.scheduling.state.gang_sources import GangKey
from gpuslice.scheduling.state.roster import Gang, Shortfall

VACANCY_SECONDS = 60.0
# The Job controller waits 10 s to replace a failed pod, and twice as long after each failure.
LONGEST_JOB_DELAY_SECONDS = 600.0


class KeptRoom:
    def __init__(self, books: Books) -> None:
        self._ledger = books.ledger
        self._roster = books.roster
        self._jobs = books.replicas.jobs
        self._nominated = books.ledger.in_state(State.NOMINATED)
        self._vacated = books.ledger.in_state(State.VACATED)
        self._lost = books.roster.losses.members

    def member_leaves(self, gang: Gang, uid: str) -> None:
        bound = self._ledger.in_state(State.BOUND).get(uid)
        if bound and gang.members[uid].controller:
            self._roster.departing[uid] = gang
            if bound.footprint.shares and not gang.run.evicted:
                self._lost[uid] = gang.members[uid]
        if uid not in gang.unbound or uid in gang.nominees:
            self.drop_nominations(gang)

    def evictions_changed(self, gang: Gang) -> None:
        """A gang that is evicted whole was to give up its room."""
        holders = gang.run.holders.keys()
        gang.run.evicted = bool(holders) and holders <= self._ledger.leaving.keys()
        if gang.run.evicted:
            for uid, its in (*self._roster.departing.items(), *self._roster.vacancies.items()):
                if its is gang:
                    self._lost.pop(uid, None)

    def vacate(self, uid: str, now: float) -> bool:
        """Keep a gone member's room for its replacement. False if there is no call to."""
        gang = self._roster.departing.pop(uid, None)
        is_awaited = gang and any(uid in it.victims for it in self._nominated.values())
        if is_awaited or not (gang and self._may_want(gang, uid)):
            self._lost.pop(uid, None)
            return False
        deadline = now + VACANCY_SECONDS
        self._ledger.amend(
            uid, state=State.VACATED, deadline=deadline, leaves_by=None, terminating=False
        )
        self._roster.vacancies[uid], gang.planned_at = gang, -1
        return True

    def record_of(self, uid: str) -> KeptMember | None:
        """What the next leader needs to keep this vacancy, if no member is left by then."""
        gang, member = self._roster.vacancies.get(uid), self._lost.get(uid)
        if not (gang and member and member.unit.owner and gang.names == {member.gang}):
            return None
        unit, (_, scope, stage) = member.unit, gang.key
        return KeptMember(member.gang, member.unit.owner, scope, stage, unit.role, unit.copy)

    def take_over(self, uid: str, vacancy: Promise, record: KeptMember | None) -> None:
        """Of an earlier leader. The next tick asks whether its owner still makes such a pod."""
        if record:
            unit = Unit(owner=record.owner, role=record.role, copy=record.copy)
            key = GangKey(frozenset([record.gang]), record.scope, record.stage)
            self._lost[uid] = Membership(name=record.gang, minimum=1, unit=unit)
            gangs: Iterable[Gang] = [self._roster.gang_at(key)]
        else:
            workload = vacancy.marks.workload
            ours = (it for it in self._roster if any(m.controller == workload for m in it.stated))
            gangs = (it for it in ours if self._wanted(it, [uid]))
        if gang := next(iter(gangs), None):
            self._ledger.put(uid, vacancy)
            self._roster.vacancies[uid], gang.planned_at = gang, -1

    def spoken_for(self, claimant: Gang | None) -> set[str]:
        """The lost members, terminating ones too, whose room is kept for other gangs than this."""
        departing = _by_gang(self._roster.departing).items()
        vacancies = _by_gang(self._roster.vacancies)
        return {
            it
            for gang, uids in departing
            if gang is not claimant
            for it in self._wanted(gang, [*vacancies.get(gang, ()), *uids])
        }

    def of_restarts(self) -> dict[str, Promise]:
        """No running pod needs this room, so a more urgent claim may take it."""
        vacancies = self._roster.vacancies
        return {uid: it for uid, it in self._vacated.items() if not vacancies[uid].run.holders}

    def any_for(self, gang: Gang) -> bool:
        return bool(gang.nominees) or gang in self._roster.vacancies.values()

    def waits_for_victims(self, gang: Gang) -> bool:
        return any(self._nominated[it].victims for it in gang.nominees if it in self._nominated)

    def lift(self, gang: Gang) -> None:
        """Inside a trial: drop all that is kept for the gang, but for members yet to be made."""
        vacated = [uid for uid in self._vacated if self._roster.vacancies[uid] is gang]
        short = self._roster.shortfall(gang) if vacated else None
        if isinstance(short, Shortfall) and short.missing:
            vacated.sort(key=lambda uid: _likeness(self._vacated[uid], short))
            unclaimed = max(len(vacated) - short.needs.total(), 0)
            del vacated[: min(short.missing.total(), unclaimed)]
        for uid in (*vacated, *filter(self._nominated.__contains__, gang.nominees)):
            self._ledger.drop(uid)

    def drop_nominations(self, gang: Gang) -> None:
        for uid in filter(self._nominated.__contains__, gang.nominees):
            self._ledger.drop(uid)
        gang.nominees, gang.reserved_until = {}, None

    def renew_reservation(self) -> None:
        """An urgent pod may take reserved room, which the gang then waits for again."""
        for gang in self._roster.waiting:
            for uid, nomination in gang.nominees.items() if gang.reserved else ():
                if uid not in self._nominated and not self._ledger.get(uid):
                    self._ledger.put(uid, nomination)

    def expire(self, now: float, *, leading: bool) -> None:
        departing = _by_gang(self._roster.departing) if self._roster.vacancies else {}
        for gang, uids in _by_gang(self._roster.vacancies).items():
            kept = [uid for uid in uids if uid in self._vacated]
            # A standby cannot tell a restart from an eviction. It reads the leader's word later.
            is_due = kept and (leading or gang.run.holders)
            lasting = self._lasting(gang, kept, departing.get(gang, ()), now) if is_due else set()
            for uid in (uid for uid in uids if uid not in lasting):
                if uid in self._vacated:
                    self._ledger.drop(uid)
                del self._roster.vacancies[uid]
                self._lost.pop(uid, None)
        for gang in self._roster.waiting:
            if gang.reserved_until is None:
                if not gang.nominees.keys() <= self._nominated.keys():
                    self.drop_nominations(gang)
            elif now >= gang.reserved_until or not leading:
                self.drop_nominations(gang)
                gang.short_since = now

    def _lasting(
        self, gang: Gang, uids: Collection[str], departing: Collection[str], now: float
    ) -> set[str]:
        """A restart may begin only once the last old pod has gone, so its room waits together."""
        kept, restarts = {uid: self._vacated[uid] for uid in uids}, not gang.run.holders
        ending = any(self._ledger.is_on_its_way_out(uid, now) for uid in departing)
        latest = max(it.deadline for it in kept.values())
        # Once all of it exists again, it is for room that it waits, and not for its Job.
        backs_off = not (restarts and gang.short_since is not None)
        reserved = {it.node for it in self._nominated.values() if it.reserved}

        def lasts(vacancy: Promise) -> bool:
            # Else a gang that keeps failing would starve those for whom its room was to drain.
            yields = restarts and vacancy.node in reserved
            if yields and not self._ledger.has_room_for(vacancy.footprint):
                return False
            delay = LONGEST_JOB_DELAY_SECONDS * (backs_off and vacancy.marks.workload in self._jobs)
            return (restarts and ending) or now < (latest if restarts else vacancy.deadline) + delay

        wanted = self._wanted(gang, [*uids, *departing])
        return {uid for uid, it in kept.items() if uid in wanted and lasts(it)}

    def _may_want(self, gang: Gang, uid: str) -> bool:
        """Whether a restart has all that it needs is left to the next tick."""
        if gang.run.holders:
            return bool(self._wanted(gang, [uid]))
        return self._roster.losses.may_be_remade(uid) and not self._roster.has_succeeded(uid)

    def _wanted(self, gang: Gang, uids: Collection[str]) -> set[str]:
        """Those of its lost members whose replacements it needs."""
        uids = [uid for uid in uids if not self._roster.has_succeeded(uid)]
        short = self._roster.shortfall(gang) if gang.members else None
        if isinstance(short, Shortfall) and short.holds_cards:
            return set(uids if short.is_part_bound else ())
        return self._roster.losses.remade(gang.key, uids, gang.stated)


def _by_gang(gangs: Mapping[str, Gang]) -> dict[Gang, list[str]]:
    uids: dict[Gang, list[str]] = {}
    for uid, gang in gangs.items():
        uids.setdefault(gang, []).append(uid)
    return uids


def _likeness(vacancy: Promise, short: Shortfall) -> int:
    """In how many ways the member that left it is like one that waits."""
    left = vacancy.footprint
    return max(
        (
            (vacancy.marks.workload == pod.spec.marks.workload)
            + ((left.cpu_millis, left.ram_bytes) == (pod.demand.cpu_millis, pod.demand.ram_bytes))
            + (len(left.shares) == sum(it.request.count for it in pod.demand.containers))
            for pod in short.waiting
        ),
        default=0,
    )
