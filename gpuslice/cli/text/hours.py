"""`Hours` as text."""

from collections.abc import Iterator

from gpuslice.cli.output import Screen
from gpuslice.cli.text.table import table
from gpuslice.domain.duration import readable_duration
from gpuslice.domain.quantity import readable_bytes
from gpuslice.reports.base import counted, listed
from gpuslice.reports.usage.hours import Hours, HoursRow
from gpuslice.reports.usage.rightsizing import Suggestion

MAX_LISTED = 10
_PRICED = ("BILLED", "COST", "IDLE COST")


def hours_lines(
    hours: Hours, screen: Screen, *, only_suggestions: bool, suggests: bool = True
) -> Iterator[str]:
    first = ", the first data in Prometheus," if hours.since_first_data else ""
    yield from screen.wrap(f"GPU-hours from {hours.since}{first} to {hours.until}")
    yield ""
    if not hours.rows:
        yield "No slice was granted."
    elif not only_suggestions:
        heading = [hours.by.removeprefix("label:").upper(), "PODS", "GRANTED", "USED", "MEMORY"]
        heading += ["IDLE", "NO DATA", *(() if hours.total.cost is None else _PRICED)]
        rows = [_cells(it.name or "(none)", it) for it in hours.rows]
        yield from table([heading, *rows, _cells("(total)", hours.total)], screen)
        yield ""
    if hours.rows and suggests:
        yield from _suggestions(hours, screen, None if only_suggestions else MAX_LISTED)
    for note in notes_on(hours):
        yield from screen.wrap(note, "! ", "yellow")


def notes_on(hours: Hours) -> Iterator[str]:
    """Why the figures may be incomplete."""
    for gap in hours.gaps[:MAX_LISTED]:
        length = readable_duration(gap.seconds)
        yield f"no data from {gap.node or 'any node'} for {length}, {gap.start} to {gap.end}"
    if more := len(hours.gaps[MAX_LISTED:]):
        yield f"and {counted(more, 'shorter gap')}, which -o json lists"
    if hours.gaps:
        yield "a gap is never counted as idle, and pods that began or ended in one may lack hours"
    yield from hours.warnings


def _cells(name: str, row: HoursRow) -> list[str]:
    amounts = (row.granted_gpu_hours, row.used_gpu_hours, row.memory_gpu_hours, row.idle_gpu_hours)
    priced = () if row.cost is None else (row.billed_gpu_hours, row.cost, row.idle_cost)
    figures = (*amounts, row.unmeasured_gpu_hours, *priced)
    return [name, f"{row.pods:,}", *(f"{it:,.2f}" for it in figures if it is not None)]


def _suggestions(hours: Hours, screen: Screen, most: int | None) -> Iterator[str]:
    if not hours.suggestions:
        yield "No smaller request is suggested."
        return
    heading = ["WORKLOAD", "CONTAINER", "MODEL", "HAS", "PEAK", "SUGGESTED", "LIMIT", "SAVES"]
    yield from table([heading, *map(_suggested, hours.suggestions[:most])], screen, names=3)
    if more := len(hours.suggestions) - len(hours.suggestions[:most]):
        yield f"and {more:,} more, which --suggestions lists"
    saved = f"{sum(it.saved_gpu_hours for it in hours.suggestions):,.2f} GPU-hours"
    if hours.total.cost is not None:
        saved += f", which cost {sum(it.saved_cost or 0 for it in hours.suggestions):,.2f}"
    models = [f"{count:,} {model}".strip() for model, count in hours.cards_freed.items()]
    cards = counted(sum(hours.cards_freed.values()), "card")
    freed = f"{cards} ({listed(models, MAX_LISTED)})" if models else "no whole card"
    yield from screen.wrap(
        f"These requests would have saved {saved}. "
        f"For the pods that ran at the end, they would free {freed}."
    )


def _suggested(it: Suggestion) -> list[str]:
    shares = (
        (it.granted_core, it.granted_memory_bytes),
        (it.peak_core, it.peak_memory_bytes),
        (it.suggested_core, it.suggested_memory_bytes),
    )
    sizes = (f"{core}% {readable_bytes(size)}" for core, size in shares)
    name = f"{it.namespace}/{it.workload}"
    limit = readable_bytes(it.suggested_limit_bytes) if it.suggested_limit_bytes else "-"
    return [name, it.container, it.model, *sizes, limit, f"{it.saved_gpu_hours:,.2f}"]
