"""What gangs' minimums come from besides their members: PodGroups and owners."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from msgspec.structs import replace

from gpuslice.domain.gang import Holdup, Membership, PodGroup, Wait
from gpuslice.domain.gang_terms import Owner, Terms, terms_of
from gpuslice.domain.gang_topology import Wishes
from gpuslice.domain.gang_unit import OwnerKey, OwnerKind


class GangKey(NamedTuple):
    # More than one where gangs are joined.
    names: frozenset[str]
    scope: str = ""
    stage: str = ""


class Minimum(NamedTuple):
    """Of a gang, or of one of several that are joined."""

    total: int
    # By `Membership.name`.
    roles: Counter[str]


class GangSources:
    def __init__(self) -> None:
        # By API group, and NAMESPACE/NAME. Text says why one cannot be read.
        self.pod_groups: dict[tuple[str, str], PodGroup | str] = {}
        self.owners: dict[OwnerKey, Owner | str] = {}
        # The kinds of owner that will be listed, and have not been yet.
        self.unlisted: set[OwnerKind] = set()

    def terms(self, member: Membership) -> Terms | Holdup:
        owner = self.owners.get(member.unit.owner) if member.unit.owner else None
        return terms_of(member, self.pod_groups.get((member.api_group, member.gang)), owner)

    def resolve(self, member: Membership) -> Membership:
        """With the role by which it counts now, and the topology that it inherits."""
        terms, inherited = self.terms(member), self._inherited(member)
        role = terms.role if isinstance(terms, Terms) else ""
        name = f"{member.gang}#{role}" if role else member.gang
        if (name, inherited) == (member.name, member.inherited):
            return member
        key, preferred = _own_topology(member)
        preferred = (inherited.preferred,) if inherited.preferred else preferred
        return replace(
            member,
            name=name,
            topology_key=key or inherited.required,
            levels=replace(member.levels, preferred=preferred),
            inherited=inherited,
        )

    def key_of(self, member: Membership) -> GangKey:
        group, terms = self._group(member), self.terms(member)
        if joined := member.joined or (group and group.joined):
            return GangKey(joined)
        stage = terms.stage if isinstance(terms, Terms) else ""
        return GangKey(frozenset([member.gang]), member.scope, stage)

    def minimums(
        self, names: frozenset[str], members: Iterable[Membership]
    ) -> dict[str, Minimum] | Holdup:
        """Where members disagree, the largest counts."""
        totals, roles = dict.fromkeys(names, 0), {name: dict[str, int]() for name in names}
        for member in members:
            if member.unit.owner and member.unit.owner[0] in self.unlisted:
                return Holdup(Wait.TURN)
            if isinstance(terms := self.terms(member), Holdup):
                return terms
            totals[member.gang] = max(totals[member.gang], terms.minimum)
            known = roles[member.gang]
            known |= {role: it for role, it in terms.roles.items() if it > known.get(role, 0)}
        if empty := [name for name, total in totals.items() if not total]:
            return Holdup(Wait.POD_GROUP, f"pod of the joined gang {min(empty)}")
        return {
            name: Minimum(
                max(totals[name], sum(roles[name].values())),
                Counter({f"{name}#{role}": it for role, it in roles[name].items()}),
            )
            for name in sorted(names)
        }

    def edition(self, members: Iterable[Membership]) -> int:
        """It goes up with each edit of a spec that could change the gang's size."""
        groups = {(it.api_group, it.gang) for it in members}
        owners = {it.unit.owner for it in members if it.unit.owner}
        sources = [*map(self.pod_groups.get, groups), *map(self.owners.get, owners)]
        return sum(it.generation for it in sources if isinstance(it, PodGroup | Owner))

    def expected(self, members: Iterable[Membership]) -> int:
        """How many pods these members' owners run at once."""
        terms = {it.unit.owner: self.terms(it) for it in members}
        return sum(it.expected for it in terms.values() if isinstance(it, Terms))

    def remakes(self, member: Membership) -> int:
        """How many pods of its template its owner keeps running, as far as that is known."""
        unit = member.unit
        owner = self.owners.get(unit.owner) if unit.owner else None
        if not (isinstance(owner, Owner) and owner.runs(unit.copy)):
            return 0
        return template.total if (template := owner.templates.get(unit.role)) else 0

    def finished(self, member: Membership) -> int:
        """By the status of its Job."""
        job = self.owners.get(member.unit.job) if member.unit.job else None
        return job.finished if isinstance(job, Owner) and job.uid == member.controller else 0

    def _inherited(self, member: Membership) -> Wishes:
        """For a level that it does not state: its PodGroup's, or else its owner's."""
        owner = self.owners.get(member.unit.owner) if member.unit.owner else None
        sources = (self._group(member), owner)
        wishes = [it.topology for it in sources if isinstance(it, PodGroup | Owner)]
        key, preferred = _own_topology(member)
        return Wishes(
            "" if key else next((it.required for it in wishes if it.required), ""),
            "" if preferred else next((it.preferred for it in wishes if it.preferred), ""),
        )

    def _group(self, member: Membership) -> PodGroup | None:
        group = self.pod_groups.get((member.api_group, member.gang))
        return group if isinstance(group, PodGroup) else None


def _own_topology(member: Membership) -> tuple[str, tuple[str, ...]]:
    """The key that its own annotations require, and those that they prefer."""
    return (
        "" if member.inherited.required else member.topology_key,
        () if member.inherited.preferred else member.levels.preferred,
    )
