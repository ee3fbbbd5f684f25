"""Members that have succeeded. They count, or a Job's last pods would never start."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping

from gpuslice.domain.gang import Membership
from gpuslice.scheduling.state.gang_sources import GangKey, GangSources


class Succeeded:
    def __init__(self, sources: GangSources) -> None:
        self._sources = sources
        self._by_uid: dict[str, Membership] = {}
        self._by_gang: dict[str, Counter[Membership]] = {}

    def __contains__(self, uid: str) -> bool:
        return uid in self._by_uid

    def set(self, uid: str, member: Membership | None) -> Membership | None:
        """Returns what it was."""
        if old := self._by_uid.pop(uid, None):
            self._by_gang[old.gang] -= Counter([old])
            if not self._by_gang[old.gang]:
                del self._by_gang[old.gang]
        if member:
            self._by_uid[uid] = member
            self._by_gang.setdefault(member.gang, Counter())[member] += 1
        return old

    def of_this_run(
        self,
        key: GangKey,
        live: Collection[Membership],
        deleted: Mapping[Membership, int],
        *,
        running: bool,
    ) -> Counter[str]:
        """By `Membership.name`. Pods with no controller may be left from an earlier run."""
        if not (deleted or any(it.unit.job for it in live) or self._by_gang.keys() & key.names):
            return Counter()
        runs = {it.run for it in live if it.run or running}
        counts = Counter[tuple[str, str]]()
        for member, count in (*self._of(key), *deleted.items()):
            counts[member.name, member.controller] += count * (member.run in runs)
        counts |= Counter({(it.name, it.controller): self._sources.finished(it) for it in live})
        done = Counter[str]()
        for (name, _), count in counts.items():
            done[name] += count
        return done

    def of_earlier_steps(self, key: GangKey, live: Collection[Membership], minimum: int) -> int:
        """Those of other controllers, such as an initializer's.

        A controller that had the whole minimum was an earlier run, as a CronJob leaves behind.
        """
        if self._by_gang.keys().isdisjoint(key.names):
            return 0
        runs = {it.run for it in live}
        others = Counter[str]()
        for member, count in self._of(key):
            is_step = member.run not in runs if member.run else member.api_group
            others[member.run] += count if is_step and not member.by_unit else 0
        return sum(count for count in others.values() if count < minimum)

    def _of(self, key: GangKey) -> Iterator[tuple[Membership, int]]:
        for name in key.names:
            for member, count in self._by_gang.get(name, {}).items():
                if self._sources.key_of(member) == key:
                    yield self._sources.resolve(member), count
