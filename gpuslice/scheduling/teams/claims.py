"""Who is far enough over their fair share to give cards back for one pod or gang.

Each pod is weighed at its middle: by its team's load with half of the pod. It takes only from pods
that weigh more by a margin, so no victim can take its room straight back.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gpuslice.scheduling.patience import YOUNG_SECONDS
from gpuslice.scheduling.pods import PendingPod, UnboundPod
from gpuslice.scheduling.state.books import Books
from gpuslice.scheduling.teams.team import Team, Total

# Giving back begins at the first of these, and then goes on until the loads are all but even.
MARGIN, _MARGIN_ONCE_BEGUN = 1.25, 1.02
# It has ended when nothing was given back for this long.
_PAUSE_SECONDS = 120.0
# Long work is spared for this many times as long, while either team's other pods do get to start.
_WHILE_MOVING = 12


class Giver(NamedTuple):
    """A sibling of the claimant's team, or of one above that."""

    team: Team
    # How much more it has than would put it at the margin.
    excess: float
    # Whether only pods that have just started may go.
    only_young: bool


def size_and_age(books: Books, pods: Sequence[PendingPod], now: float) -> tuple[float, float]:
    """The least that the pods come to, and since when all of them have waited."""
    alike = {pod.demand: pod for pod in pods}
    cards = {demand: books.fitter.cards_for(pod) for demand, pod in alike.items()}
    since = max((pod.waits_since for pod in pods), default=now)
    return sum(cards[pod.demand] for pod in pods), min(since, now)


def givers(books: Books, team: Team, cards: float, since: float, now: float) -> Iterator[Giver]:
    """For a pod or gang of so many `cards` that has waited `since` then."""
    fairness, spare_for = books.fairness, books.patience.spare_work_for
    still_since = max(since, _last_gain(books, team, now))
    margin = _MARGIN_ONCE_BEGUN if _has_begun(books, team, now) else MARGIN
    for ours in team.line:
        borrowed, weight = fairness.borrowed(ours, Total.CLAIMED), fairness.terms(ours).weight
        inside_min = borrowed + cards <= 0
        load = margin * (max(borrowed + cards / 2, 0) + fairness.debt(ours)) / weight
        for theirs in ours.parent.children if ours.parent else books.teams.top:
            has, its_weight = (
                fairness.borrowed(theirs, Total.STAYING),
                fairness.terms(theirs).weight,
            )
            # The past may hold a claim back, but cards go only to a team that has less now too.
            if theirs is ours or has <= 0 or has / its_weight <= borrowed / weight:
                continue
            excess = has - (0 if inside_min else max(load * its_weight - fairness.debt(theirs), 0))
            is_stuck = now >= max(still_since, theirs.last_start) + spare_for
            only_young = not (inside_min or is_stuck or now >= since + _WHILE_MOVING * spare_for)
            # Young pods go only for one that just missed their room. A backlog is served in order.
            just_missed = now <= min(since, theirs.last_start) + YOUNG_SECONDS
            if excess > 0 and (just_missed or not only_young):
                yield Giver(theirs, excess, only_young)


def note_giving_back(books: Books, claimant: UnboundPod, now: float) -> None:
    if team := books.teams.of(claimant):
        books.rebalanced[team.quota.name] = now, _last_gain(books, team, now)


def _last_gain(books: Books, team: Team, now: float) -> float:
    """When a pod of the team last started, before any giving back that is going on."""
    return books.rebalanced[team.quota.name][1] if _has_begun(books, team, now) else team.last_start


def _has_begun(books: Books, team: Team, now: float) -> bool:
    run = books.rebalanced.get(team.quota.name)
    return run is not None and now < run[0] + _PAUSE_SECONDS
