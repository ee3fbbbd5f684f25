"""A place in line, what would start now, recent waits and an answer's age, as text."""

from collections.abc import Callable, Iterable, Iterator

from gpuslice.cli.output import Screen
from gpuslice.domain.duration import readable_duration
from gpuslice.domain.quantity import exact_bytes
from gpuslice.reports.base import counted
from gpuslice.reports.own.offers import Offer
from gpuslice.reports.own.prospects import InLine, NamespaceUsage, Outlook
from gpuslice.reports.own.reading import PARTIAL, age_sentence
from gpuslice.reports.own.waits import RecentWait
from gpuslice.reports.status.cards import Usage
from gpuslice.reports.status.teams import TeamUse


def outlook_sections(told: Outlook) -> dict[str, list[str]]:
    return {
        "In line": [f"place {told.place:,} of {told.in_line:,}"] if told.place else [],
        "Team": [_share(told.team)] if told.team else [],
        "Lately": [_wait(told.recent_wait)] if told.recent_wait else [],
        "As of": [age_sentence(told.as_of)] if told.as_of else [],
    }


def with_prospect_lines(
    lines: Callable[[Usage, Screen], Iterable[str]], usage: Usage, screen: Screen
) -> Iterator[str]:
    yield from lines(usage, screen)
    if not isinstance(usage, NamespaceUsage):
        return
    sections = {
        "In line": [_in_line(it, usage.in_line) for it in usage.next_in_line],
        "Fits now": [*map(_offer, usage.starts_now)]
        or ["nothing, for lack of free room or of quota"],
        "Lately": [*map(_wait, usage.recent_waits)],
        "As of": [age_sentence(usage.as_of), *[PARTIAL] * usage.partial] if usage.as_of else [],
    }
    for title, rows in sections.items():
        colour = "red" if title == "As of" and usage.as_of and usage.as_of.stale else None
        for index, row in enumerate(rows):
            yield from screen.wrap(row, f"{'' if index else title:<10}", colour)


def _share(team: TeamUse) -> str:
    has = f"{team.name} has {team.used_cards:g} of a fair share of {team.fair_share_cards:g} cards"
    bounds = [
        f"{word} {amount}"
        for it in team.limits[:1]
        for word, amount in zip(("min", "max"), it.readable[1:3], strict=True)
        if amount != "-"
    ]
    return f"{has} ({', '.join(bounds)}, in {team.limits[0].counts})" if bounds else has


def _in_line(first: InLine, length: int) -> str:
    more = f", with {first.pods - 1:,} more like it" * (first.pods > 1)
    return f"{first.pod} has place {first.place:,} of {length:,}{more}"


def _offer(offer: Offer) -> str:
    compute = f"{offer.core}% of the compute" if offer.core else "no compute"
    whole = f", or {counted(offer.whole_cards, 'whole card')}" * bool(offer.whole_cards)
    where = f"on {offer.model or 'a card'} in the cluster"
    return f"{where}: {exact_bytes(offer.memory_bytes)} with {compute}{whole}"


def _wait(wait: RecentWait) -> str:
    half, most = map(readable_duration, (wait.median_seconds, wait.p90_seconds))
    return (
        f"of {wait.pods:,} pods that asked for {wait.size} and started in the last day, "
        f"half waited at most {half}, and 9 in 10 at most {most}"
    )
