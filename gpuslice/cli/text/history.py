"""Evictions as text."""

from collections.abc import Iterator

from gpuslice.cli.output import Screen
from gpuslice.cli.text.table import table
from gpuslice.reports.history import Eviction

_HEADING = ("TIME", "POD", "NODE", "REASON", "MESSAGE")


def history_lines(evictions: list[Eviction], screen: Screen) -> Iterator[str]:
    rows = [
        (it.time, f"{it.namespace}/{it.name}", it.node, it.reason.value, it.message)
        for it in evictions
    ]
    return table([_HEADING, *rows], screen, names=len(_HEADING))
