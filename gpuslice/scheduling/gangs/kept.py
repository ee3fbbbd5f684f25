"""Room that is kept for a gang outside its turn: nominations, and what its gone members left."""

from gpuslice.scheduling.state.ledger import Ledger
from gpuslice.scheduling.state.promise import State
from gpuslice.scheduling.state.roster import Gang, Roster, Shortfall

# The Job controller waits 10 s to replace a failed pod, and twice as long after each failure.
VACANCY_SECONDS = 60.0


class KeptRoom:
    def __init__(self, ledger: Ledger, roster: Roster) -> None:
        self._ledger = ledger
        self._roster = roster
        self._nominated = ledger.in_state(State.NOMINATED)
        self._vacated = ledger.in_state(State.VACATED)
        # By UID: bound members that a controller will replace, while they terminate and after.
        self._departing: dict[str, Gang] = {}
        self._departed: dict[str, Gang] = {}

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
        self._ledger.amend(uid, state=State.VACATED, deadline=deadline, terminating=False)
        self._departed[uid], gang.planned_at = gang, -1
        return True

    def any_for(self, gang: Gang) -> bool:
        return bool(gang.nominees) or gang in self._departed.values()

    def lift(self, gang: Gang) -> None:
        """Inside a trial: drop all that is kept for the gang."""
        vacated = [uid for uid in self._vacated if self._departed[uid] is gang]
        for uid in (*vacated, *(gang.nominees.keys() & self._nominated.keys())):
            self._ledger.drop(uid)

    def drop_nominations(self, gang: Gang) -> None:
        for uid in gang.nominees.keys() & self._nominated.keys():
            self._ledger.drop(uid)
        gang.nominees, gang.reserved_until = {}, None

    def renew_reservation(self) -> None:
        """An urgent pod may take reserved room, which the gang then waits for again."""
        for gang in self._roster.waiting:
            for uid, nomination in gang.nominees.items() if gang.reserved else ():
                if uid not in self._nominated and not self._ledger.get(uid):
                    self._ledger.put(uid, nomination)

    def expire(self, now: float, *, leading: bool) -> None:
        for uid, gang in list(self._departed.items()):
            kept = self._vacated.get(uid)
            if kept and (now >= kept.deadline or not self._misses(gang, uid)):
                self._ledger.drop(uid)
            if uid not in self._vacated:
                del self._departed[uid]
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
