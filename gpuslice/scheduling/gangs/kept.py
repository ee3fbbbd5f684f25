"""Room that is kept for a gang outside its turn: nominations, and what its gone members left."""

from gpuslice.scheduling.promise import Promise, State
from gpuslice.scheduling.state.books import Books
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
        # By UID: bound members that a controller will replace, while they terminate.
        self._departing: dict[str, Gang] = {}

    def member_leaves(self, gang: Gang, uid: str) -> None:
        if gang.members[uid].controller and uid in self._ledger.in_state(State.BOUND):
            self._departing[uid] = gang
        if uid not in gang.unbound or uid in gang.nominees:
            self.drop_nominations(gang)

    def vacate(self, uid: str, now: float) -> bool:
        """Keep a gone member's room for its replacement. False if there is no call to."""
        gang = self._departing.pop(uid, None)
        if not (gang and self._misses(gang, uid)):
            return False
        if any(uid in nomination.victims for nomination in self._nominated.values()):
            return False
        deadline = now + VACANCY_SECONDS
        self._ledger.amend(
            uid, state=State.VACATED, deadline=deadline, leaves_by=None, terminating=False
        )
        self._roster.vacancies[uid], gang.planned_at = gang, -1
        return True

    def take_over(self, uid: str, vacancy: Promise) -> bool:
        """Of an earlier leader. False if no gang of that controller misses a member."""
        for gang in self._roster:
            ours = any(it.controller == vacancy.marks.workload for it in gang.stated)
            if ours and self._misses(gang, uid):
                self._ledger.put(uid, vacancy)
                self._roster.vacancies[uid], gang.planned_at = gang, -1
                return True
        return False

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
        for uid, gang in list(self._roster.vacancies.items()):
            if kept := self._vacated.get(uid):
                delay = LONGEST_JOB_DELAY_SECONDS * (kept.marks.workload in self._jobs)
                if now >= kept.deadline + delay or not self._misses(gang, uid):
                    self._ledger.drop(uid)
            if uid not in self._vacated:
                del self._roster.vacancies[uid]
        for gang in self._roster.waiting:
            if gang.reserved_until is None:
                if not gang.nominees.keys() <= self._nominated.keys():
                    self.drop_nominations(gang)
            elif now >= gang.reserved_until or not leading:
                self.drop_nominations(gang)
                gang.short_since = now

    def _misses(self, gang: Gang, uid: str) -> bool:
        short = self._roster.shortfall(gang) if gang.members else None
        running = isinstance(short, Shortfall) and short.is_part_bound
        return running and not self._roster.has_succeeded(uid)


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
