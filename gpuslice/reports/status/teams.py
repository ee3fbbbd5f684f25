"""The tree of teams: each one's use, beside its min, its fair share and its max."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from fractions import Fraction

from gpuslice.domain.team_quota import CARDS, Amount, TeamQuota, Unit
from gpuslice.domain.team_tree import BOUNDLESS, leaves_open_to, team_of_namespace
from gpuslice.reports.base import Report
from gpuslice.reports.snapshot import Snapshot
from gpuslice.scheduling import view


class LimitUse(Report, kw_only=True):
    # As the quota spells it. The amounts are in its unit.
    resource: str
    used: float
    # None is no bound.
    min: float | None
    max: float | None
    borrowed: float
    # As after its max was lowered. Its pods go on, and no new one starts.
    over_max: bool = False
    # The same for people: what is counted, and the four amounts.
    counts: str
    readable: list[str]


class TeamUse(Report, kw_only=True):
    name: str
    # Empty at the top of the tree, where the depth is 0.
    parent: str
    depth: int
    namespaces: list[str]
    limits: list[LimitUse]
    # In cards, whatever its quota counts, and with the teams below it.
    used_cards: float
    fair_share_cards: float
    # The mean of what it has borrowed, in which the past counts ever less.
    past_use_cards: float
    # What is wrong with its quota, and what holds meanwhile.
    problem: str = ""


def teams_of(snapshot: Snapshot, namespace: str | None = None) -> list[TeamUse]:
    """Each comes before those below it."""
    teams = sorted(snapshot.view.teams(), key=lambda team: team.quota.name)
    shown = teams_open_to(namespace, [it.quota for it in teams]) if namespace else None
    below = defaultdict[str, list[view.TeamUse]](list)
    for team in teams:
        if shown is None or team.quota.name in shown:
            below[team.quota.parent].append(team)
    past = snapshot.view.past_use(snapshot.now).borrowed
    problems = {it.quota.name: it.problem for it in snapshot.quotas if it.quota}

    def subtree(parent: str, depth: int) -> Iterator[TeamUse]:
        for team in below[parent]:
            quota = team.quota
            yield TeamUse(
                name=quota.name,
                parent=parent,
                depth=depth,
                namespaces=list(quota.namespaces),
                limits=[_limit(team, name, *it) for name, it in quota.resources.items()],
                used_cards=_cards(team.used.get(CARDS, 0)),
                fair_share_cards=_cards(snapshot.fair_shares[quota.name]),
                past_use_cards=_cards(past.get(quota.name, 0)),
                problem=problems.get(quota.name, ""),
            )
            yield from subtree(quota.name, depth + 1)

    return list(subtree("", 0))


def quota_faults(snapshot: Snapshot, namespace: str | None = None) -> list[str]:
    """Of the quotas that are not in force, and so have no team to show them."""
    own = (it for it in snapshot.quotas if namespace in (None, it.metadata.namespace))
    return [f"{it.title}: {it.problem}" for it in own if it.problem and not it.quota]


def _cards(percent: float | Fraction) -> float:
    return round(float(percent) / 100, 2)


def teams_open_to(namespace: str, quotas: Sequence[TeamQuota]) -> set[str]:
    """The teams that its pods may be charged to, and those above them."""
    own, parents = team_of_namespace(quotas, namespace), {it.name: it.parent for it in quotas}
    names = set[str]()
    for name in (own, *(it.name for it in leaves_open_to(quotas, namespace))):
        while name and name not in names:
            names.add(name)
            name = parents[name]
    return names


def _limit(team: view.TeamUse, resource: str, unit: Unit, scale: int) -> LimitUse:
    quota = team.quota
    used, least = team.used.get(unit, Fraction()), quota.min.get(unit, Fraction())
    # A resource with no min borrows nothing, if the team's min is stated in another.
    stated = unit in quota.min or not quota.min
    most, borrowed = quota.max.get(unit), max(used - least, Fraction()) * stated
    shown = used, least if stated else None, most, borrowed if stated else None
    return LimitUse(
        resource=resource,
        used=float(used / scale),
        min=float(least / scale) if least < BOUNDLESS else None,
        max=None if most is None else float(most / scale),
        borrowed=float(borrowed / scale),
        over_max=most is not None and used > most,
        counts=str(unit),
        readable=["-" if it is None else _said(unit, it) for it in shown],
    )


def _said(unit: Unit, amount: Amount) -> str:
    return unit.describe(amount) if amount < BOUNDLESS else "all"
