"""Which level of the tree of teams holds a pod back, and what would help."""

from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from fractions import Fraction

from msgspec.structs import replace

from gpuslice.domain import names
from gpuslice.domain.refusal import Cause, Refusal
from gpuslice.domain.team_quota import CARDS
from gpuslice.domain.team_tree import leaves_open_to
from gpuslice.reports.base import listed
from gpuslice.reports.snapshot import Snapshot
from gpuslice.scheduling.pods import UnboundPod
from gpuslice.scheduling.promise import State

# Shares are floats. Less than this, in percent of a card, is no difference.
_SLACK = 0.5
_MOST_COPIES = 10_000


def about_limit(snapshot: Snapshot, pod: UnboundPod, refusal: Refusal) -> str:
    """The scheduler says "at its max" of any team that has too little left."""
    level = snapshot.scheduler.stopped_at(pod) if refusal.cause is Cause.TEAM_MAX else None
    if not (level and level.is_max and level.left):
        return refusal.detail
    return f"{level.account} has {level.left} left of its max ({level.limit}), and it needs more"


def as_passing(text: str) -> str:
    """The same, where it is not known what is left."""
    return text.replace(" is at its max (", " would pass its max (")


def limit_advice(snapshot: Snapshot, pod: UnboundPod, refusal: Refusal) -> Iterator[str]:
    """For a pod that no team can be charged for, or that is stopped by a limit."""
    if refusal.cause is Cause.NO_TEAM:
        yield from _naming_advice(snapshot, pod)
        return
    level, line = snapshot.scheduler.stopped_at(pod), snapshot.view.teams_of(pod)
    name = level.team if level else line[0]
    if level and level.is_too_large:
        limit = f"{'max' if level.is_max else 'min'} of {level.account} ({level.limit})"
        raised = f"the annotation {names.USER_MAX}" if level.is_user else "the quota"
        yield (
            f"By itself it is larger than the {limit}, so waiting does not help. Ask for less, "
            f"or have {raised} of team {name} raised."
        )
    elif level and level.is_user:
        yield (
            f"It starts when that user's other pods end, or the annotation {names.USER_MAX} "
            f"of team {name} is raised."
        )
    elif name != line[0]:
        yield (
            f"Its team {line[0]} is under {name}, whose max counts every team below it. "
            f"It starts when their pods end, or the quota of {name} is raised."
        )
    else:
        yield "It starts when the team's other pods end, or its quota is raised."
    for each in snapshot.quotas:
        if each.quota and each.quota.name == name and each.problem:
            yield f"{each.title} has a fault: {each.problem}."


def team_advice(snapshot: Snapshot, pod: UnboundPod, copies: int, *, exists: bool) -> Iterator[str]:
    """For so many pods that are within every limit, and find no room."""
    has_claim = pod.demand.containers and not pod.marks.goes_last
    if has_claim and (team := snapshot.scheduler.team_of(pod, copies)):
        name, is_inside = team
        if not name:
            yield "Its namespace has no quota, so it gets only room that no team claims."
        elif not is_inside:
            yield f"Team {name} would be borrowing, so its min takes nothing back for it."
            more = (replace(pod, uid=f"more-{it}") for it in range(min(copies, _MOST_COPIES)))
            shares = snapshot.fair_shares if exists else snapshot.fair_shares_with(more)
            yield _share_advice(snapshot, pod, copies, shares)
        elif not pod.may_preempt:
            yield f"Team {name} is under its min, but the pod's preemptionPolicy is Never."
        else:
            yield f"Team {name} is under its min, but no borrowers can go that would make room."
            yield from _exempt_advice(snapshot, pod)
    if snapshot.forbidden:
        unread = listed(sorted(snapshot.forbidden), 3)
        yield f"This answer ignores {unread}, which you may not list."


def _naming_advice(snapshot: Snapshot, pod: UnboundPod) -> Iterator[str]:
    quotas, named = [team.quota for team in snapshot.view.teams()], pod.marks.team
    choices = sorted(it.name for it in leaves_open_to(quotas, pod.namespace))
    if not choices:
        yield f"No team is open to namespace {pod.namespace}."
    elif snapshot.view.team(named) is None and (near := get_close_matches(named[:80], choices, 1)):
        yield f"Did you mean team {near[0]}?"
    else:
        yield f"The teams that are open to namespace {pod.namespace}: {listed(choices, 8)}."
    if snapshot.view.team(named) and all(it.parent != named for it in quotas):
        yield f"The annotation {names.OPEN_TO} on the quota of {named} opens it to a namespace."


def _share_advice(
    snapshot: Snapshot, pod: UnboundPod, copies: int, shares: Mapping[str, float]
) -> str:
    """Teams are compared from the top down, so the highest that is over its share decides."""
    line, cost = snapshot.view.teams_of(pod), copies * snapshot.scheduler.cards_for(pod)
    past = snapshot.view.past_use(snapshot.now).borrowed
    used = {name: float(it.used.get(CARDS, 0)) for name in line if (it := snapshot.view.team(name))}
    over = [name for name in line if used[name] + cost > shares[name] + _SLACK]
    name = over[-1] if over else line[0]
    who = f"Team {name}" if name == line[0] else f"Team {name}, above {line[0]},"
    has = f"{who} has {_say(used[name])} of a fair share of {_say(shares[name])} cards"
    if not over:
        return f"{has}, so it goes before the teams that are over theirs."
    said = f"{has}, and {_say(cost)} more would pass that, so teams that are under theirs go first."
    if past.get(name, 0) > _SLACK:
        said += f" Its past use, a mean of {_say(past[name])} borrowed cards, lowers that share."
    return said


def _say(percent: float) -> str:
    return CARDS.describe(Fraction(percent))


def _exempt_advice(snapshot: Snapshot, pod: UnboundPod) -> Iterator[str]:
    bound = (it for it in snapshot.view.promises(State.BOUND).values() if it.footprint.shares)
    holders = {it.namespace: replace(pod, namespace=it.namespace, marks=it.marks) for it in bound}
    if exempt := sorted(name for name, it in holders.items() if not snapshot.scheduler.team_of(it)):
        yield f"Namespaces that are exempt from quotas give nothing back: {listed(exempt, 3)}."
