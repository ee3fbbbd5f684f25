"""`Top` as text."""

from collections.abc import Iterator

from gpuslice.cli.output import Screen
from gpuslice.cli.text.table import table
from gpuslice.domain.duration import readable_duration
from gpuslice.domain.quantity import readable_bytes
from gpuslice.reports.base import counted, listed
from gpuslice.reports.usage.top import Top, TopRow

MAX_REASONS = 10


def top_lines(top: Top, screen: Screen) -> Iterator[str]:
    total = top.total
    if top.rows:
        heading = [top.by.upper(), "GPUS", "COMPUTE", "USED", "MEMORY", "USED", "IDLE"]
        rows = [heading, *map(_cells, top.rows)]
        if any(it.limit_memory_bytes for it in top.rows):
            limits = (it.limit_memory_bytes for it in top.rows)
            column = ["LIMIT", *(readable_bytes(it) if it else "-" for it in limits)]
            rows = [[*row[:-2], it, *row[-2:]] for row, it in zip(rows, column, strict=True)]
        yield from table(rows, screen)
        yield ""
    if total.slices:
        idle = f"{total.idle_gpus:,.2f} GPUs in {counted(total.idle_slices, 'slice')}"
        if total.unknown_slices:
            idle = (
                f"at least {idle}"
                if total.idle_slices
                else "unknown, as no slice is known to be so"
            )
        period = readable_duration(top.idle_after_seconds)
        yield f"Granted   {total.granted_gpus:,.2f} GPUs in {counted(total.slices, 'slice')}"
        sooner = ", or past their timeout" * bool(total.offered_slices)
        yield from screen.wrap(
            f"{idle}, with no compute for {period} or more{sooner}", "Idle      "
        )
        if over := [it.name for it in top.rows if it.over_core_slices]:
            beyond = f"{listed(over, 5)}, with more compute in use than a slice was granted"
            yield from screen.wrap(beyond, "Over      ", "yellow")
        if total.offered_slices:
            offered = counted(total.offered_slices, "slice")
            yield f"On offer  {offered} past the idle timeout, to any pod that waits"
    else:
        yield "No slice was found."
    if total.unknown_slices:
        unknown = f"the use of {counted(total.unknown_slices, 'slice')}, shown as ? or +?"
        yield from screen.wrap(unknown, "Unknown   ", "yellow")
    if cards := [
        f"{readable_bytes(it.memory_bytes)} on {it.node}/gpu-{it.minor}"
        for it in top.untraced_cards
    ]:
        untraced = f"{listed(cards, 5)}, which no process accounts for and USED leaves out"
        yield from screen.wrap(untraced, "Untraced  ", "yellow")
    if recorded := top.recorded_nodes:
        where = listed([it.name for it in recorded], 5)
        source = f"the use on {where} is from the Device's last record: {recorded[0].reason}"
        yield from screen.wrap(source, "Recorded  ")
    by_reason: dict[str, list[str]] = {}
    for node in top.unread_nodes:
        by_reason.setdefault(node.reason, []).append(node.name)
    for reason, nodes in list(by_reason.items())[:MAX_REASONS]:
        yield from screen.wrap(f"cannot read {listed(nodes, 5)}: {reason}", "! ", "yellow")
    if more := sum(map(len, list(by_reason.values())[MAX_REASONS:])):
        yield f"! and {counted(more, 'node')} more"


def _cells(row: TopRow) -> list[str]:
    more = "+?" if row.unknown_slices and row.slices > 1 else ""
    if row.idle_slices == row.slices:
        idle = readable_duration(row.idle_seconds or 0)
    elif row.idle_slices:
        idle = f"{row.idle_slices} of {row.slices}"
    else:
        idle = "?" if row.unknown_slices else "-"
    return [
        row.name,
        f"{row.granted_gpus:,.2f}",
        "spare"
        if row.opportunistic_slices == row.slices and not row.granted_core
        else f"{row.granted_core}%",
        "?" if row.used_core is None else f"{row.used_core}%{more}",
        readable_bytes(row.granted_memory_bytes),
        "?" if row.used_memory_bytes is None else f"{readable_bytes(row.used_memory_bytes)}{more}",
        idle,
    ]
