"""Each team's use, beside its min and max."""

from fractions import Fraction

from gpuslice.domain.team_quota import Unit
from gpuslice.reports.base import Report
from gpuslice.reports.snapshot import Snapshot
from gpuslice.scheduling import view


class LimitUse(Report, kw_only=True):
    # As the quota spells it. The amounts are in its unit.
    resource: str
    used: float
    min: float
    max: float | None
    borrowed: float
    # The same for people: what is counted, and the four amounts.
    counts: str
    readable: list[str]


class TeamUse(Report, kw_only=True):
    name: str
    namespaces: list[str]
    limits: list[LimitUse]


def teams_of(snapshot: Snapshot, namespace: str | None = None) -> list[TeamUse]:
    teams = sorted(snapshot.view.teams(), key=lambda team: team.quota.name)
    return [
        TeamUse(
            name=team.quota.name,
            namespaces=list(team.quota.namespaces),
            limits=[_limit(team, name, *it) for name, it in team.quota.resources.items()],
        )
        for team in teams
        if namespace in (None, *team.quota.namespaces)
    ]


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
        min=float(least / scale),
        max=None if most is None else float(most / scale),
        borrowed=float(borrowed / scale),
        counts=str(unit),
        readable=["-" if amount is None else unit.describe(amount) for amount in shown],
    )
