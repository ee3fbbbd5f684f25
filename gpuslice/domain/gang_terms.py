"""A gang's minimum, from what a member, its PodGroup and its owner say."""

from collections import Counter
from collections.abc import Iterable, Mapping

from msgspec import Struct

from gpuslice.domain import names
from gpuslice.domain.gang import ALL, MAX_GANG_SIZE, Holdup, Membership, PodGroup, Wait
from gpuslice.domain.gang_topology import NO_WISHES, Wishes


class Template(Struct, frozen=True, kw_only=True):
    """One of an owner's pod templates."""

    # How many pods each of its `copies` of a controller runs at once.
    pods: int
    copies: int = 1
    # Templates of one stage have their pods made together. Others wait for some to run or end.
    stage: str = ""
    # Its own annotations gang-size and gang-name.
    size: str = ""
    gang: str = ""

    @property
    def total(self) -> int:
        return self.pods * self.copies


class Owner(Struct, frozen=True, kw_only=True):
    # By role.
    templates: Mapping[str, Template]
    # Whether each template's pods have a controller of their own.
    separate: bool = False
    uid: str = ""
    generation: int = 0
    # Of a Job: the pods that have ended and are not replaced, even if they are deleted.
    finished: int = 0
    # False once it is suspended, finished or being deleted.
    live: bool = True
    # Of a LeaderWorkerSet: how many groups it has, each of which is a gang.
    groups: int | None = None
    topology: Wishes = NO_WISHES

    def runs(self, copy: str) -> bool:
        """Whether it would make a lost pod again, which had this `Unit.copy`."""
        is_index = copy.isascii() and copy.isdecimal() and len(copy) < 10
        return self.live and (self.groups is None or (is_index and int(copy) < self.groups))

    @property
    def sizes(self) -> dict[str, int]:
        return {role: it.total for role, it in self.templates.items()}


class Terms(Struct, frozen=True):
    minimum: int
    # The roles that have a minimum of their own, within the gang's.
    roles: Mapping[str, int] = {}
    # The member's role, if it is one of those.
    role: str = ""
    stage: str = ""
    # How many pods its owner runs in that stage, if that is known.
    expected: int = 0


def terms_of(
    member: Membership, group: PodGroup | str | None, owner: Owner | str | None
) -> Terms | Holdup:
    """Text in place of an object says why that cannot be used."""
    if member.error:
        return Holdup(Wait.UNREADABLE, member.error)
    templates = owner.templates if isinstance(owner, Owner) else {}
    own = templates.get(member.unit.role)
    stage = own.stage if own else ""
    peers = {role: it for role, it in templates.items() if it.stage == stage}
    if own and own.size:
        peers = {role: it for role, it in peers.items() if it.size and it.gang == own.gang}
    expected = sum(it.total for it in peers.values())
    role, roles = member.unit.role, dict[str, int]()
    if member.whole and templates:
        minimum = expected
        roles = {role: it.total for role, it in peers.items()} if own else {}
    elif member.minimum:
        minimum = member.minimum
        if own and own.size and isinstance(owner, Owner) and owner.separate:
            roles = {} if own.gang or member.api_group else _per_controller(peers)
            role = role if role in roles else f"{role}/{member.unit.copy}"
    elif member.whole and member.unit.owner:
        missing = Holdup(Wait.POD_GROUP, f"{' '.join(member.unit.owner)} that gpuslice may read")
        return Holdup(Wait.UNREADABLE, owner) if isinstance(owner, str) else missing
    elif member.whole:
        return Holdup(Wait.POD_GROUP, f"owner from which {names.GANG_SIZE}: {ALL} takes a size")
    elif isinstance(group, PodGroup):
        minimum, role = group.minimum, member.task
        later = {role for role, it in templates.items() if it.stage != stage}
        roles = {role: least for role, least in group.roles if role not in later}
    elif group:
        return Holdup(Wait.UNREADABLE, group)
    else:
        return Holdup(Wait.POD_GROUP, f"PodGroup {member.gang} of {member.api_group}")
    minimum = max(minimum, sum(roles.values()))
    if any(it.stage for it in templates.values()):
        minimum = min(minimum, expected)
    if member.unit.most and member.by_unit:
        minimum = min(minimum, member.unit.most)
    if minimum > MAX_GANG_SIZE:
        return Holdup(Wait.UNREADABLE, f"it has more than {MAX_GANG_SIZE:,} pods, the limit")
    roles = {role: least for role, least in roles.items() if least}
    if sum(roles.values()) > minimum or (len(templates) == 1 and roles.keys() == templates.keys()):
        roles = {}
    return Terms(max(minimum, 1), roles, role if role in roles else "", stage, expected)


def _per_controller(templates: Mapping[str, Template]) -> dict[str, int]:
    """If each controller can meet its own template's number, that is the minimum of each."""
    if sum(it.copies for it in templates.values()) > MAX_GANG_SIZE:
        return {}
    roles = {}
    for role, it in templates.items():
        digits = it.size.isascii() and it.size.isdecimal() and len(it.size) < 10
        least = int(it.size) if digits else it.pods
        if least > it.pods:
            return {}
        if least == it.pods or it.copies == 1:
            roles[role] = least * it.copies
        else:
            roles |= {f"{role}/{copy}": least for copy in range(it.copies)}
    return roles


def lacking(
    gang: str, minimum: int, roles: Counter[str], has: Counter[str], waiting: Iterable[str]
) -> Counter[str]:
    """How many more members it needs, by their `Membership.name`.

    What the roles leave of the minimum falls to the first that wait, and else to `gang`.
    """
    needs = roles - has
    rest, spoken_for = minimum - has.total() - needs.total(), needs.copy()
    for name in waiting if rest > 0 else ():
        if spoken_for[name] > 0:
            spoken_for[name] -= 1
        elif rest > 0:
            needs[name] += 1
            rest -= 1
    return needs + Counter({gang: rest})
