"""Summaries side by side in one table."""

from collections.abc import Sequence

from rich import box
from rich.table import Table

from gpuslice.sim.fill.comparison import Summary


def heading(summary: Summary) -> str:
    seeds = summary.seeds
    runs = f"seed {seeds[0]}" if len(seeds) == 1 else f"mean of seeds {seeds[0]}-{seeds[-1]}"
    state = ", steady state" if summary.turnovers else ""
    return f"{summary.nodes:,} nodes, {summary.gpus:,} GPUs, {summary.load:.0%} load{state}, {runs}"


def comparison_table(summaries: Sequence[Summary]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    table.add_column("")
    for summary in summaries:
        table.add_column(summary.policy, justify="right")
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
