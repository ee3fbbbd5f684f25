"""`gpuslice simulate`"""

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gpuslice.cli.options import Format, Output
from gpuslice.domain.errors import UserError

if TYPE_CHECKING:
    from gpuslice.sim.packing.comparison import Summary
    from gpuslice.sim.packing.trace import Trace

_MAX_LOAD = 5
_MAX_TURNOVERS = 100
_PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def simulate(
    nodes: Annotated[Path | None, typer.Option(metavar="CSV", help="The cluster's nodes.")] = None,
    pods: Annotated[Path | None, typer.Option(metavar="CSV", help="The pods to replay.")] = None,
    load: Annotated[float, typer.Option(help="GPU asked for, where 1.0 is the cluster.")] = 1.0,
    seed: Annotated[int, typer.Option(help="Decides the order of pods and nodes.")] = 42,
    seeds: Annotated[
        int, typer.Option(min=1, max=1000, help="Average this many seeds, from --seed up.")
    ] = 1,
    policy: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="tight (the default), binpack, spread, best-fit, fgd or all. Repeat to compare.",
        ),
    ] = None,
    departures: Annotated[
        bool, typer.Option("--departures", help="Let pods leave, and report the steady state.")
    ] = False,
    turnovers: Annotated[
        float, typer.Option(help="With --departures: how often the pods are replaced.")
    ] = 3.0,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw allocation against load.")
    ] = None,
    output: Output = Format.TEXT,
) -> None:
    """Replay a workload through the placement code, and report how tightly it packs.

    With no files, a built-in synthetic workload runs.
    """
    from rich.console import Console

    from gpuslice.cli.output import show_data
    from gpuslice.sim.packing.report import comparison_table, heading

    if not 0 < load <= _MAX_LOAD:
        raise UserError(f"--load must be above 0 and at most {_MAX_LOAD}, where 1.0 means 100%")
    if not 0 < turnovers <= _MAX_TURNOVERS:
        raise UserError(f"--turnovers must be above 0 and at most {_MAX_TURNOVERS}")
    if plot:
        _check_plot(plot)
    policies, trace = _policies(policy or ["tight"]), _trace(nodes, pods)
    summaries = _run(trace, policies, load, range(seed, seed + seeds), turnovers * departures)
    if output is Format.TEXT:
        typer.echo(heading(summaries[0]) + "\n")
        Console().print(comparison_table(summaries))
    else:
        show_data(summaries[0] if len(summaries) == 1 else summaries, output)
    if plot:
        from gpuslice.sim.packing.plot import plot_allocation

        plot_allocation(summaries, plot)


def _check_plot(path: Path) -> None:
    if find_spec("matplotlib") is None:
        raise UserError("--plot needs matplotlib; install it with: pip install 'gpuslice[plot]'")
    if path.suffix.lower() not in _PLOT_SUFFIXES:
        raise UserError(f"--plot: {path} should end in one of {', '.join(_PLOT_SUFFIXES)}")
    if not path.parent.is_dir():
        raise UserError(f"--plot: there is no directory {path.parent}")


def _policies(given: Sequence[str]) -> list[str]:
    from gpuslice.sim.packing.comparison import POLICIES

    names = [name.strip().lower() for each in given for name in each.split(",")]
    for name in names:
        if name not in (*POLICIES, "all"):
            raise UserError(f"--policy: {name[:40]!r} is not one of {', '.join(POLICIES)}, all")
    return list(POLICIES if "all" in names else dict.fromkeys(names))


def _trace(nodes: Path | None, pods: Path | None) -> "Trace":
    from gpuslice.sim.packing.csv_trace import read_trace
    from gpuslice.sim.packing.synthetic import synthetic_trace

    if nodes and pods:
        return read_trace(nodes, pods)
    if nodes or pods:
        raise UserError("give both --nodes and --pods, or neither for the built-in workload")
    return synthetic_trace()


def _run(
    trace: "Trace", policies: Sequence[str], load: float, seeds: range, turnovers: float
) -> list["Summary"]:
    from rich.console import Console
    from rich.progress import Progress, TaskID

    from gpuslice.sim.packing.comparison import simulate_policy

    summaries = []
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as display:
        tasks = [display.add_task(policy, total=len(seeds)) for policy in policies]
        for policy, task in zip(policies, tasks, strict=True):

            def advance(done: float, task: TaskID = task) -> None:
                display.update(task, completed=done)

            summaries.append(
                simulate_policy(
                    trace, policy, load=load, seeds=seeds, turnovers=turnovers, progress=advance
                )
            )
    return summaries
