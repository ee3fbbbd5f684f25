"""Run gpuslice, HAMi and KAI on the same work. A peer takes part if its files are given."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Annotated

import typer

from benchmarks.measure import Targets, openb
from benchmarks.peers import rows
from benchmarks.peers.arena import Entrant, arenas
from benchmarks.peers.figures import Figures
from benchmarks.peers.hami import Hami
from benchmarks.peers.kai import Kai, KaiFiles
from benchmarks.peers.ours import Gpuslice
from benchmarks.peers.work import nodes_of_eight, resized

app = typer.Typer(help=__doc__, add_completion=False, pretty_exceptions_enable=False)

Traces = Annotated[Path, typer.Argument(help="The directory of the openb CSV files.")]
Binary = Annotated[Path | None, typer.Option(exists=True, dir_okay=False, resolve_path=True)]
Flags = Annotated[list[str] | None, typer.Option(help="One more flag for its scheduler.")]


@dataclass(frozen=True)
class Field:
    ours: Sequence[Entrant]
    hami: Sequence[partial[Hami]]
    kai: Sequence[Entrant]

    def all(self, *, packing: bool = False) -> list[Entrant]:
        """HAMi packs best when it is offered every node, and is faster with a sample."""
        return [*self.ours, *(partial(it, every_node=packing) for it in self.hami), *self.kai]


@app.callback()
def contenders(
    context: typer.Context,
    hami_scheduler: Binary = None,
    hami_flag: Flags = None,
    hami_waits_for_lock: Annotated[
        bool, typer.Option(help="Label each pod so that it waits for HAMi's lock on its node.")
    ] = True,
    kai_scheduler: Binary = None,
    kai_binder: Binary = None,
    kai_podgrouper: Binary = None,
    kai_crds: Annotated[Path | None, typer.Option(exists=True, file_okay=False)] = None,
    kai_flag: Flags = None,
    kai_gogc: Annotated[int, typer.Option(help="KAI's operator sets 400.")] = 400,
    kai_binders: Annotated[int, typer.Option(help="KAI's scale tests have 100 workers.")] = 100,
    gpuslice: Annotated[bool, typer.Option(help="Leave it out to try a peer's settings.")] = True,
) -> None:
    hami, kai = [], []
    if hami_scheduler:
        flags, waits = hami_flag or (), hami_waits_for_lock
        hami.append(partial(Hami, binary=hami_scheduler, flags=flags, waits_for_lock=waits))
    if kai_scheduler and kai_binder and kai_podgrouper and kai_crds:
        files = KaiFiles(kai_scheduler, kai_binder, kai_podgrouper, kai_crds)
        kai.append(
            partial(Kai, files=files, flags=kai_flag or (), gogc=kai_gogc, binders=kai_binders)
        )
    elif kai_scheduler or kai_binder or kai_podgrouper or kai_crds:
        raise typer.BadParameter(
            "KAI needs --kai-scheduler, --kai-binder, --kai-podgrouper and --kai-crds"
        )
    context.obj = Field([Gpuslice] if gpuslice else [], hami, kai)


@app.command()
def allocation(
    context: typer.Context,
    traces: Traces,
    nodes: int = 121,
    seed: int = 42,
    seeds: int = 3,
    turnovers: float = 2.0,
) -> None:
    """Fill a part of openb's nodes, and then replace the pods."""
    figures, whole = Figures(), openb(traces, "default")
    for each in range(seed, seed + seeds):
        trace = resized(whole, nodes, each)
        with arenas(context.obj.all(packing=True), trace.nodes) as field:
            rows.allocation(field, figures, trace, each, turnovers)
    targets = _report(figures)
    for what in (rows.FILLED, rows.TURNING):
        for peer, ratio in figures.ratios(what, fmean).items():
            targets.at_least(f"{what}, over {peer}'s", ratio, 1)
    targets.finish()


@app.command()
def speed(
    context: typer.Context,
    traces: Traces,
    nodes: int = 1_213,
    pods: Annotated[int, typer.Option(help="In each turn. All of them must fit.")] = 500,
    turns: int = 3,
    seed: int = 42,
) -> None:
    """Pods bound a second, with the CPU time and the memory that they take."""
    figures, trace = Figures(), resized(openb(traces, "default"), nodes, seed)
    with arenas(context.obj.all(), trace.nodes) as field:
        rows.speed(field, figures, trace, seed, pods, turns)
    targets = _report(figures)
    for peer, ratio in figures.ratios(rows.RATE).items():
        targets.at_least(f"{rows.RATE}, over {peer}'s", ratio, 2 if peer == Hami.label else 1)
    _no_more(targets, figures, [rows.MEMORY])


@app.command()
def latency(
    context: typer.Context, traces: Traces, nodes: int = 1_213, gang: int = 200, turns: int = 3
) -> None:
    """The time to bind one pod, and a gang, on a quiet cluster."""
    figures = Figures()
    with arenas(context.obj.all(), resized(openb(traces, "default"), nodes, 42).nodes) as field:
        rows.latency(field, figures, gang, turns)
    _no_more(_report(figures), figures, figures.names("ms") + figures.names("seconds"))


@app.command()
def reclaim(
    context: typer.Context, nodes: Annotated[int, typer.Option(min=8)] = 24, turns: int = 3
) -> None:
    """The time to honour a team's min, and the pods evicted for it. HAMi has no min."""
    figures = Figures()
    with arenas([*context.obj.ours, *context.obj.kai], nodes_of_eight(nodes)) as field:
        rows.reclaim(field, figures, 8 * nodes, turns)
    _no_more(_report(figures), figures, figures.names("seconds") + figures.names("pods evicted"))


@app.command()
def crash(context: typer.Context, nodes: int = 20, kills: int = 4, seed: int = 42) -> None:
    """Kill all of a scheduler's processes in a burst, and count the oversold cards."""
    figures = Figures()
    with arenas(context.obj.all(), nodes_of_eight(nodes)) as field:
        rows.crash(field, figures, 8 * nodes, seed, kills)
    _report(figures).finish()


def _report(figures: Figures) -> Targets:
    figures.show()
    targets = Targets()
    for what in (rows.OVERSOLD, rows.MISRECORDED):
        figures.none(targets, what)
    return targets


def _no_more(targets: Targets, figures: Figures, measures: Sequence[str]) -> None:
    for what in measures:
        for peer, ratio in figures.ratios(what).items():
            targets.at_most(f"{what}, over {peer}'s", ratio, 1)
    targets.finish()


if __name__ == "__main__":
    app()
