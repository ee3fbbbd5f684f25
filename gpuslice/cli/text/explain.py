"""Explanations as text."""

from collections.abc import Iterator

from gpuslice.cli.output import Screen
from gpuslice.domain.quantity import readable_bytes
from gpuslice.reports.base import counted, listed
from gpuslice.reports.explanation import Explanation, Verdict

MAX_CAUSES_SHOWN = 10


def explanation_lines(explanations: list[Explanation], screen: Screen) -> Iterator[str]:
    for index, explanation in enumerate(explanations):
        if index:
            yield ""
        yield from _lines(explanation, screen)


def _lines(told: Explanation, screen: Screen) -> Iterator[str]:
    colour = "green" if told.verdict in (Verdict.FITS, Verdict.BOUND) else "red"
    yield from screen.wrap(f"{told.subject} {told.summary}", colour=colour)
    if told.asks_for:
        yield from screen.wrap("; ".join(told.asks_for), "  Asks for  ")
    for index, spot in enumerate(told.placements[:MAX_CAUSES_SHOWN]):
        share = (f"{spot.core}%, " if spot.core else "") + readable_bytes(spot.memory_bytes)
        title = "" if index else ("Holds" if told.verdict is Verdict.BOUND else "Gets")
        yield from screen.wrap(f"{share} on gpu-{spot.minor} of {spot.node}", f"  {title:<10}")
    if len(told.placements) > MAX_CAUSES_SHOWN:
        yield f"{'':<12}and {len(told.placements) - MAX_CAUSES_SHOWN:,} more"
    for index, obstacle in enumerate(told.obstacles[:MAX_CAUSES_SHOWN]):
        where = f"{counted(len(obstacle.nodes), 'node')} ({listed(obstacle.nodes, 3)})"
        yield from screen.wrap(f"{where}: {obstacle.reason}", f"  {'' if index else 'Why':<10}")
    if rest := told.obstacles[MAX_CAUSES_SHOWN:]:
        yield f"{'':<12}and {counted(len(rest), 'rarer cause')}; see -o yaml"
    for index, advice in enumerate(told.advice):
        yield from screen.wrap(advice, f"  {'' if index else 'Help':<10}")
