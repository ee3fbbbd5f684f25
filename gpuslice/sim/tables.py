"""Summaries side by side."""

from collections.abc import Callable, Iterator, Sequence

from rich import box
from rich.table import Table

from gpuslice.sim.fill.comparison import Summary
from gpuslice.sim.timed.summary import TimedSummary, Waits

# The data has them all.
_MAX_GROUPS_SHOWN = 20


def heading(summary: Summary | TimedSummary) -> str:
    seeds, pooled = summary.seeds, "seeds"
    if isinstance(summary, Summary):
        pace = f"{summary.load:.0%} load{', steady state' if summary.turnovers else ''}"
        pooled = "mean of seeds"
    elif summary.hold is not None:
        pace = f"demand held at {100 * summary.hold:g}%"
    else:
        pace = "the trace's times" if summary.scale == 1 else f"arrivals {summary.scale:g}x as fast"
    runs = f"seed {seeds[0]}" if len(seeds) == 1 else f"{pooled} {seeds[0]}-{seeds[-1]}"
    return f"{summary.nodes:,} nodes, {summary.gpus:,} GPUs, {pace}, {runs}"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "never"
    for unit, size, least in (("d", 86_400, 2), ("h", 3_600, 2), ("min", 60, 1)):
        if seconds >= least * size:
            return f"{seconds / size:.1f}".removesuffix(".0") + f" {unit}"
    return f"{seconds:.0f} s"


def comparison_table(summaries: Sequence[Summary]) -> Table:
    table = _table([""], [each.policy for each in summaries], narrow=False)
    allocated = (f"{each.gpu_allocation_percent:.2f}%" for each in summaries)
    table.add_row("GPU allocated", *allocated, style="bold")
    if any(each.eight_gpu_pods_placed_percent is not None for each in summaries):
        eights = (_percent(each.eight_gpu_pods_placed_percent, "-") for each in summaries)
        table.add_row("8-GPU pods placed", *eights)
    table.add_row()
    table.add_row("Load at first failure")
    for sizes in zip(*(summary.sizes for summary in summaries), strict=True):
        failures = (_percent(each.first_failure_load_percent, "never") for each in sizes)
        table.add_row(f"  {sizes[0].size}", *failures)
    return table


def _percent(value: float | None, otherwise: str) -> str:
    return otherwise if value is None else f"{value:.1f}%"


def totals_table(summaries: Sequence[TimedSummary]) -> Table:
    table = _table([""], [each.policy for each in summaries])

    def add(title: str, cell: Callable[[TimedSummary], str], style: str = "") -> None:
        table.add_row(title, *map(cell, summaries), style=style)

    add("Time measured", lambda it: duration(3_600 * it.measured_hours))
    add("GPU asked for", lambda it: f"{it.gpu_demand_percent:.2f}%")
    add("GPU allocated", lambda it: f"{it.gpu_allocation_percent:.2f}%", "bold")
    add("  to lost work", lambda it: f"{it.lost_work_percent:.2f}%")
    add("GPU hours lost", lambda it: f"{it.lost_gpu_hours:,.1f}")
    add("Moves", lambda it: f"{it.moves:,}")
    add("Reservations", lambda it: f"{it.reservations:,}")
    add("Other evictions", lambda it: f"{sum(it.evictions.values()):,}")
    for reason in summaries[0].evictions:
        if any(counts := [each.evictions[reason] for each in summaries]):
            table.add_row(f"  {reason}", *(f"{count:,}" for count in counts))
    add("Pods", lambda it: f"{it.pods:,}")
    add("  never ran", lambda it: f"{it.never_ran:,}")
    if any(each.never_fit for each in summaries):
        add("  could never fit", lambda it: f"{it.never_fit:,}")
    return table


def waits_tables(summaries: Sequence[TimedSummary]) -> Iterator[Table]:
    yield _waits_table("Wait by size", {it.policy: it.waits_by_size for it in summaries})
    if len(summaries[0].waits_by_priority) > 1:
        yield _waits_table("By priority", {it.policy: it.waits_by_priority for it in summaries})
    if len(summaries[0].waits_by_team) > 1:
        yield _waits_table("By team", {it.policy: it.waits_by_team for it in summaries})


def _waits_table(title: str, by_policy: dict[str, list[Waits]]) -> Table:
    compared = len(by_policy) > 1
    figures = ["pods", "p50", "p95", "longest", "never ran", "moves"]
    table = _table([title, *[""] * compared], figures)
    groups: dict[str, dict[str, Waits]] = {}
    for policy, all_waits in by_policy.items():
        for waits in all_waits:
            groups.setdefault(waits.group, {})[policy] = waits
    for group, rows in list(groups.items())[:_MAX_GROUPS_SHOWN]:
        for at, (policy, it) in enumerate(rows.items()):
            table.add_row(
                "" if at else group,
                *[policy] * compared,
                f"{it.pods:,}",
                *map(duration, (it.p50_seconds, it.p95_seconds, it.longest_seconds)),
                f"{it.never_ran:,}",
                f"{it.moves:,.0f}",
            )
    if len(groups) > _MAX_GROUPS_SHOWN:
        table.add_row(f"{len(groups) - _MAX_GROUPS_SHOWN:,} more in -o json")
    return table


def _table(labels: Sequence[str], figures: Sequence[str], *, narrow: bool = True) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=narrow)
    for title in labels:
        table.add_column(title)
    for title in figures:
        table.add_column(title, justify="right")
    return table
