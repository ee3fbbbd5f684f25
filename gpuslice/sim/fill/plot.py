"""Allocation against load, as a picture. Importing this needs the `plot` extra."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from gpuslice.domain.errors import UserError
from gpuslice.sim.fill.comparison import Summary
from gpuslice.sim.fill.report import heading

# Told apart with any colour vision, and by their dashes in print.
LINES = {
    "tight": ("#0072b2", "-"),
    "fgd": ("#d55e00", "--"),
    "best-fit": ("#009e73", "-."),
    "binpack": ("#cc79a7", ":"),
    "spread": ("#777777", ":"),
}
# The policies hardly differ until the cluster is nearly full, so only the end of the run is drawn.
_SHOWN_FROM = 0.6


def plot_allocation(summaries: Sequence[Summary], path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for summary in summaries:
        curve = summary.allocation_percent_by_load
        loads = [load for load in curve if load >= _SHOWN_FROM * max(curve)]
        colour, dashes = LINES[summary.policy]
        shown = [curve[load] for load in loads]
        axes.plot(loads, shown, color=colour, linestyle=dashes, label=summary.policy)
    axes.set_title(heading(summaries[0]), loc="left", fontsize="medium")
    axes.set(xlabel="GPU asked for", ylabel="GPU allocated")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter())
    tidy(axes)
    axes.legend(frameon=False)
    save(figure, path)


def tidy(axes: Axes) -> None:
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)


def save(figure: Figure, path: Path) -> None:
    try:
        figure.savefig(path, dpi=120)
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}") from None
