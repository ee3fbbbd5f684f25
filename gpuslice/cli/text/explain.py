"""Explanations as text."""

from collections.abc import Iterator

from gpuslice.cli.output import Screen
from gpuslice.cli.text.prospects import outlook_sections
from gpuslice.reports.base import counted, listed
from gpuslice.reports.explain.explanation import Explanation, Verdict
from gpuslice.reports.explain.subjects import Answer
from gpuslice.reports.own.prospects import Outlook

MAX_ROWS_SHOWN = 10
# Of the pods that a change leaves without room.
MAX_EXPLAINED = 3


def explanation_lines(answer: Answer, screen: Screen) -> Iterator[str]:
    paragraphs = [list(_lines(told, screen)) for told in answer.explanations]
    paragraphs += [screen.wrap(sentence) for sentence in answer.skipped]
    for index, lines in enumerate(paragraphs):
        if index:
            yield ""
        yield from lines


def change_lines(answer: Answer, screen: Screen) -> Iterator[str]:
    """What the change does to the pods that wait, and to those of the nodes that go."""
    waiting = [it for it in answer.explanations if not it.leaves]
    displaced = [it for it in answer.explanations if it.leaves]
    for sentence in answer.skipped:
        yield from screen.wrap(sentence)
    for some, noun, outcome in (
        (waiting, "waiting pod", "would run"),
        (displaced, "displaced pod", "would have room elsewhere"),
    ):
        fitting = [it for it in some if it.verdict is Verdict.FITS]
        if some:
            yield screen.text(
                f"{len(fitting):,} of {counted(len(some), noun)} {outcome}.", bold=True
            )
        for row in _first(
            [" ".join([f"{it.subject} {it.summary}.", *it.warnings]) for it in fitting]
        ):
            yield from screen.wrap(row, "  ", "green")
        stuck = [it for it in some if it.verdict is not Verdict.FITS]
        for told in stuck[:MAX_EXPLAINED]:
            yield from _lines(told, screen)
        rest = [f"{it.subject} {it.summary}." for it in stuck[MAX_EXPLAINED:]]
        for row in _first(rest):
            yield from screen.wrap(row, colour="red")
    if not answer.explanations:
        yield "No GPU pod waits, and no pod would lose its node."


def _lines(told: Explanation, screen: Screen) -> Iterator[str]:
    colour = "green" if told.verdict in (Verdict.FITS, Verdict.BOUND) else "red"
    yield from screen.wrap(f"{told.subject} {told.summary}", colour=colour)
    holds = "Holds" if told.verdict is Verdict.BOUND else "Would get"
    sections = {
        "Asks for": ["; ".join(told.asks_for)],
        holds: _first([it.sentence for it in told.placements]),
        "Evicts": [listed(told.evicts, MAX_ROWS_SHOWN)],
        "Warning": told.warnings,
        "Why": _first([it.sentence for it in told.obstacles]),
        "Help": told.advice,
    }
    if isinstance(told, Outlook):
        sections |= outlook_sections(told)
    for title, rows in sections.items():
        for index, row in enumerate(rows):
            yield from screen.wrap(row, f"  {'' if index else title:<11}")


def _first(rows: list[str]) -> list[str]:
    rest = len(rows) - MAX_ROWS_SHOWN
    return rows[:MAX_ROWS_SHOWN] + [f"And {rest:,} more. To see all, add -o yaml."] * (rest > 0)
