"""Each team's fair share: what it would have if all were served in order, from an empty cluster."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gpuslice.scheduling.teams.fairness import Fairness
from gpuslice.scheduling.teams.team import Team
from gpuslice.scheduling.teams.usage import Teams


class Bid(NamedTuple):
    """For spare room."""

    most: float
    weight: float
    debt: float


def fair_shares(
    teams: Teams, fairness: Fairness, cards: float, wanted: Mapping[Team, float]
) -> dict[Team, float]:
    """`wanted` is what each team's own pods have or wait for. No team's share is more."""
    wants, shares = dict[Team, float](), dict[Team, float]()
    for team in reversed(teams.all):
        total = wanted.get(team, 0.0) + sum(wants[it] for it in team.children)
        wants[team] = min(total, fairness.terms(team).most)

    def divide(room: float, siblings: Sequence[Team]) -> None:
        mins = [min(wants[it], fairness.terms(it).least) for it in siblings]
        bids = [
            Bid(wants[it] - least, fairness.terms(it).weight, fairness.debt(it))
            for it, least in zip(siblings, mins, strict=True)
        ]
        for team, least, more in zip(siblings, mins, fill(room - sum(mins), bids), strict=True):
            shares[team] = least + more

    divide(cards, teams.top)
    for team in teams.all:
        divide(shares[team], team.children)
    return shares


def fill(room: float, bids: Sequence[Bid]) -> list[float]:
    """Raise the lowest loads together, until the room is gone or each has all that it wants."""
    starts = [(it.debt / it.weight, it.weight) for it in bids]
    ends = [((it.debt + it.most) / it.weight, -it.weight) for it in bids]
    load = weight = 0.0
    for at, change in sorted(starts + ends) if room > 0 else ():
        if weight * (at - load) >= room:
            load += room / weight
            break
        room, load, weight = room - weight * (at - load), at, weight + change
    return [min(max(load * it.weight - it.debt, 0.0), it.most) for it in bids]
