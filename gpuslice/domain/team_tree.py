"""Teams that name their parents, made into a tree in which no mistake loses a limit."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from gpuslice.domain import names
from gpuslice.domain.team_quota import ANY_NAMESPACE, CARDS, Amounts, Measure, TeamQuota, Unit

MAX_DEPTH = 8
# A min that no use passes, which is what KAI means by a quota of -1.
BOUNDLESS = Fraction(1 << 62)
HELD = "until that is mended the team keeps its min and cannot borrow"

_MOST_NAMED = 5


class Fault(NamedTuple):
    cause: str
    # What holds meanwhile.
    outcome: str


class Tree(Struct, frozen=True):
    # By name, each after its parent.
    quotas: dict[str, TeamQuota]
    faults: dict[str, list[Fault]]


def grow(quotas: Sequence[TeamQuota], may_be_parents: Collection[str]) -> Tree:
    """Their names are unique. A team whose place is broken goes to the top, and is held."""
    teams = {it.name: it for it in quotas}
    broken = dict(_without_a_parent(teams, may_be_parents)) | dict(_in_cycles(teams))
    below = _children(it for it in quotas if it.name not in broken)
    order = [(it, 1) for it in quotas if not it.parent or it.name in broken]
    for team, depth in order:
        for child in below[team.name]:
            order.append((child, depth % MAX_DEPTH + 1))
            if depth == MAX_DEPTH:
                broken[child.name] = f"it is deeper in the tree than {MAX_DEPTH} levels"
    faults = {name: [Fault(cause, HELD)] for name, cause in broken.items()}
    teams = {it.name: replace(it, parent="") if it.name in broken else it for it, _ in order}
    below = _children(teams.values())
    for name in reversed(teams):
        team, asked = teams[name], _sum(teams[it.name].min for it in below[name])
        if not team.min or (name in broken and BOUNDLESS in team.min.values()):
            teams[name] = team = _with_min(team, asked)
        elif cause := _overdrawn(team, asked):
            faults.setdefault(name, []).append(Fault(cause, "every min and max stays in force"))
        if name in broken:
            teams[name] = held(team)
    for name in teams:
        teams |= {it.name: it for it in _heirs(teams[name], [teams[it.name] for it in below[name]])}
    return Tree(teams, faults)


def held(team: TeamQuota) -> TeamQuota:
    """The team with its min as its max, on every card."""
    least = {unit: amount for unit, amount in team.min.items() if amount < BOUNDLESS}
    most = dict(least)
    for measure in {unit.measure for unit in least if unit.model}:
        of_models = sum(it for unit, it in least.items() if unit.model and unit.measure is measure)
        most[Unit(measure)] = max(least.get(Unit(measure), Fraction()), Fraction(of_models))
    # A slice need ask for no compute, so a max of that bounds nobody.
    if all(unit.measure is Measure.CORE_PERCENT for unit in most):
        most[CARDS] = least.get(Unit(Measure.CORE_PERCENT), Fraction())
    most = team.max | {unit: min(it, team.max.get(unit, it)) for unit, it in most.items()}
    return _naming(replace(team, min=least, max=most), most)


def top_promises(quotas: Sequence[TeamQuota]) -> list[TeamQuota]:
    """The teams at the top, each with a min that covers all the mins under it."""
    below = _children(quotas)

    def promised(team: TeamQuota) -> Amounts:
        own = {unit: amount for unit, amount in team.min.items() if amount < BOUNDLESS}
        under = _sum(map(promised, below[team.name]))
        return own | {unit: it for unit, it in under.items() if it > own.get(unit, 0)}

    return [replace(team, min=promised(team)) for team in below[""]]


def team_of_namespace(quotas: Iterable[TeamQuota], namespace: str) -> str:
    """The one that is charged for its pods that name none. It may be empty."""
    owners = {it: team.name for team in quotas for it in team.namespaces}
    return owners.get(namespace) or owners.get(ANY_NAMESPACE, "")


def leaves_open_to(quotas: Sequence[TeamQuota], namespace: str) -> list[TeamQuota]:
    parents = {it.parent for it in quotas}
    has_team = any(namespace in it.namespaces for it in quotas)
    leaves = (it for it in quotas if it.name not in parents)
    return [it for it in leaves if it.is_open_to(namespace, has_team=has_team)]


def _children(quotas: Iterable[TeamQuota]) -> Mapping[str, list[TeamQuota]]:
    below = defaultdict[str, list[TeamQuota]](list)
    for team in quotas:
        below[team.parent].append(team)
    return below


def _without_a_parent(
    teams: Mapping[str, TeamQuota], may_be_parents: Collection[str]
) -> Iterator[tuple[str, str]]:
    for name, team in teams.items():
        if team.parent and team.parent not in teams:
            yield name, f"its parent {team.parent[:80]!r} does not exist"
        elif team.parent and team.parent not in may_be_parents:
            label = f'{names.QUOTA_IS_PARENT}: "true"'
            needed = f"a Queue, or Koordinator's ElasticQuota with the label {label}"
            yield name, f"{team.parent} cannot be its parent, which must be {needed}"


def _in_cycles(teams: Mapping[str, TeamQuota]) -> Iterator[tuple[str, str]]:
    seen = set[str]()
    for name in teams:
        path = []
        while name in teams and name not in seen:
            seen.add(name)
            path.append(name)
            name = teams[name].parent
        cycle = path[path.index(name) :] if name in path else []
        for index, member in enumerate(cycle):
            some = [cycle[(index + it) % len(cycle)] for it in range(min(len(cycle), _MOST_NAMED))]
            round_trip = [*some, *["..."] * (len(cycle) > _MOST_NAMED), member]
            yield member, f"its parents form a cycle: {' -> '.join(round_trip)}"


def _sum(mins: Iterable[Amounts]) -> Amounts:
    """A min of one model is also a min of that many among all cards."""
    total = defaultdict[Unit, Fraction](Fraction)
    for least in mins:
        own = {unit: amount for unit, amount in least.items() if amount < BOUNDLESS}
        for unit, amount in list(own.items()):
            own[Unit(unit.measure)] = max(amount, own.get(Unit(unit.measure), amount))
        for unit, amount in own.items():
            total[unit] += amount
    return dict(total)


def _overdrawn(parent: TeamQuota, asked: Amounts) -> str:
    for unit, amount in parent.min.items():
        if asked.get(unit, 0) > amount:
            return (
                f"its children's mins of {unit} add up to {unit.describe(asked[unit])}, "
                f"above its own min of {unit.describe(amount)}"
            )
    return ""


def _with_min(parent: TeamQuota, asked: Amounts) -> TeamQuota:
    """A parent that states no min has that of its children."""
    least = {unit: min(it, parent.max.get(unit, it)) for unit, it in asked.items()}
    return _naming(replace(parent, min=least), least) if least else parent


def _heirs(parent: TeamQuota, children: Sequence[TeamQuota]) -> Iterator[TeamQuota]:
    """They take its min runtime. Those whose min has no bound divide what the rest leave of its."""
    unbounded = sum(it.min.get(CARDS) == BOUNDLESS for it in children)
    left = parent.min.get(CARDS, Fraction())
    if unbounded and left < BOUNDLESS:
        left = Fraction(max(left - _sum(it.min for it in children).get(CARDS, 0), 0), unbounded)
    for child in children:
        least = {CARDS: left} if child.min.get(CARDS) == BOUNDLESS else child.min
        runtime = parent.min_runtime if child.min_runtime is None else child.min_runtime
        yield replace(child, min=least, min_runtime=runtime)


def _naming(team: TeamQuota, units: Iterable[Unit]) -> TeamQuota:
    """Use is counted and shown only in units that some resource names."""
    more = {_resource_of(unit): (unit, 1) for unit in units if unit not in team.units}
    return replace(team, resources={**team.resources, **dict(sorted(more.items()))})


def _resource_of(unit: Unit) -> str:
    if unit.measure is Measure.PARTITIONS:
        return unit.model
    resource = {
        Measure.CARDS: names.GPU,
        Measure.MEMORY_PERCENT: names.GPU_MEMORY_RATIO,
        Measure.CORE_PERCENT: names.GPU_CORE,
        Measure.BYTES: names.GPU_MEMORY,
        Measure.SLICES: names.GPU_SHARED,
    }[unit.measure]
    return (
        f"{unit.model}.model.gpuslice.io/{resource.partition('/')[2]}" if unit.model else resource
    )
