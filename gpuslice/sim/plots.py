"""Runs as pictures. Importing this needs the `plot` extra."""

from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, PercentFormatter

from gpuslice.domain.errors import UserError
from gpuslice.sim.fill.comparison import Summary
from gpuslice.sim.tables import duration, heading
from gpuslice.sim.timed.summary import TimedSummary

# Told apart with any colour vision, and by their dashes in print.
_LINES = {
    "tight": ("#0072b2", "-"),
    "fgd": ("#d55e00", "--"),
    "best-fit": ("#009e73", "-."),
    "binpack": ("#cc79a7", ":"),
    "spread": ("#777777", ":"),
}
# The policies hardly differ until the cluster is nearly full, so only the end of the run is drawn.
_SHOWN_FROM = 0.6
_GREY = "#555555"
_WAIT_TICKS = (0, 10, 60, 600, 7_200, 86_400, 10 * 86_400, 100 * 86_400)


def plot_allocation(summaries: Sequence[Summary], path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for summary in summaries:
        curve = summary.allocation_percent_by_load
        loads = [load for load in curve if load >= _SHOWN_FROM * max(curve)]
        colour, dashes = _LINES[summary.policy]
        shown = [curve[load] for load in loads]
        axes.plot(loads, shown, color=colour, linestyle=dashes, label=summary.policy)
    axes.set(xlabel="GPU asked for", ylabel="GPU allocated")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter())
    _finish(axes, heading(summaries[0]))
    axes.legend(frameon=False)
    _save(figure, path)


def plot_timed(summaries: Sequence[TimedSummary], path: Path) -> None:
    figure = Figure(figsize=(10, 6), layout="constrained")
    (allocation, waits), (moves, lost) = figure.subplots(2, 2, height_ratios=(3, 2))
    in_days = max(each.timeline[-1].until_hours for each in summaries) > 96
    for summary in summaries:
        (colour, dashes), line = _LINES[summary.policy], summary.timeline
        times = [0, *(it.until_hours / (24 if in_days else 1) for it in line)]
        if summary is summaries[0]:
            asked = [it.gpu_demand_percent for it in line]
            allocation.stairs(asked, times, baseline=None, color="#bbbbbb", label="asked for")
        held = [it.gpu_allocation_percent for it in line]
        allocation.stairs(
            held, times, baseline=None, color=colour, ls=dashes, lw=1.5, label=summary.policy
        )
        moves.plot(times, [0, *accumulate(it.moves for it in line)], color=colour, ls=dashes)
        losses = [it.lost_work_percent for it in line]
        lost.stairs(losses, times, baseline=None, color=colour, ls=dashes, lw=1.5)
    for axes, title in (
        (allocation, "GPU allocated"),
        (moves, "Moves so far"),
        (lost, "Lost work"),
    ):
        axes.set_xlabel("days" if in_days else "hours")
        _finish(axes, title)
    for axes in (allocation, lost):
        axes.yaxis.set_major_formatter(PercentFormatter())
    moves.yaxis.set_major_locator(MaxNLocator(5, integer=True))
    moves.set_ylim(0, max(moves.get_ylim()[1], 1))
    lost.set_ylim(0, max(lost.get_ylim()[1], 0.1))
    _draw_waits(waits, summaries)
    figure.legend(
        *allocation.get_legend_handles_labels(), loc="outside lower center", ncols=6, frameon=False
    )
    figure.suptitle(heading(summaries[0]), x=0.01, ha="left")
    _save(figure, path)


def _draw_waits(axes: Axes, summaries: Sequence[TimedSummary]) -> None:
    sizes = [*dict.fromkeys(it.group for each in summaries for it in each.waits_by_size)]
    known = [it.p95_seconds or it.p50_seconds or 0 for s in summaries for it in s.waits_by_size]
    longest = max(*known, 60)
    ticks = [float(tick) for tick in _WAIT_TICKS if tick <= 2 * longest]
    never = 10 * longest
    for at, summary in enumerate(summaries):
        colour, shift = _LINES[summary.policy][0], (at + 0.5) / len(summaries) - 0.5
        for waits in summary.waits_by_size:
            ends = [never if it is None else it for it in (waits.p50_seconds, waits.p95_seconds)]
            row = sizes.index(waits.group) + 0.7 * shift
            axes.plot(ends, [row, row], color=colour)
            axes.plot(ends[1], row, "|", color=colour, ms=9, mew=2, clip_on=False)
            axes.plot(ends[0], row, "o", color=colour, ms=4, clip_on=False)
    labels = [*map(duration, ticks)]
    if any(it.p95_seconds is None for each in summaries for it in each.waits_by_size):
        ticks, labels = [*ticks, never], [*labels, duration(None)]
    axes.set_xscale("symlog", linthresh=10)
    axes.set_xticks(ticks, labels)
    axes.minorticks_off()
    axes.set_xlim(0, 1.5 * max(longest, ticks[-1]))
    axes.set_yticks(range(len(sizes)), sizes)
    axes.set_ylim(len(sizes) - 0.5, -0.5)
    marks = [
        Line2D([], [], color=_GREY, marker=it, ls="", ms=ms, mew=2)
        for it, ms in (("o", 3), ("|", 9))
    ]
    axes.legend(
        marks, ["p50", "p95"], frameon=False, ncols=2, loc="lower right", bbox_to_anchor=(1, 0.97)
    )
    _finish(axes, "Wait by pod size")


def _finish(axes: Axes, title: str) -> None:
    axes.set_title(title, loc="left", fontsize="medium")
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)


def _save(figure: Figure, path: Path) -> None:
    try:
        figure.savefig(path, dpi=120)
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}") from None
