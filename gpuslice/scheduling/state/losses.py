"""Bound members that are going or gone, and which of them their owners will make again."""

from collections import Counter
from collections.abc import Collection, Iterable

from gpuslice.domain.gang import Holdup, Membership
from gpuslice.scheduling.state.gang_sources import GangKey, GangSources


class Losses:
    def __init__(self, sources: GangSources) -> None:
        self._sources = sources
        # By UID.
        self.members: dict[str, Membership] = {}

    def may_be_remade(self, uid: str) -> bool:
        """By a look at this one alone."""
        return uid in self.members and self._sources.remakes(self.members[uid]) > 0

    def remade(self, key: GangKey, uids: Iterable[str], live: Collection[Membership]) -> set[str]:
        """Of a gang that holds no cards any more. None of them, if it could not start again."""
        sources, lost = self._sources, {it: self.members[it] for it in uids if it in self.members}
        members = {*lost.values(), *live}
        if any(it.unit.owner and it.unit.owner[0] in sources.unlisted for it in members):
            return set(lost)
        minimums = sources.minimums(key.names, members)
        if isinstance(minimums, Holdup):
            return set()
        if sources.expected(members) < sum(it.total for it in minimums.values()):
            return set()
        taken, remade = Counter[object](), set()
        for uid, member in lost.items():
            taken[template := (member.unit.owner, member.unit.role)] += 1
            if taken[template] <= sources.remakes(member):
                remade.add(uid)
        return remade
