"""`gpuslice simulate`"""

from pathlib import Path
from typing import Annotated

import typer

from gpuslice.cli.options import Context, Format, Kubeconfig, Output
from gpuslice.cli.simulate.checks import MAX_SECONDS, check_flags, check_plot
from gpuslice.domain.duration import parse_seconds

_ExtenderSeconds = Annotated[
    int,
    typer.Option(
        min=0, max=MAX_SECONDS, metavar="SECONDS", help="With --timed: as the extender's."
    ),
]


def simulate(
    command: typer.Context,
    nodes: Annotated[Path | None, typer.Option(metavar="CSV", help="The cluster's nodes.")] = None,
    pods: Annotated[Path | None, typer.Option(metavar="CSV", help="The pods to replay.")] = None,
    from_cluster: Annotated[
        bool,
        typer.Option("--from-cluster", help="Take the live nodes, and their pods unless --pods."),
    ] = False,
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
    timed: Annotated[
        bool, typer.Option("--timed", help="Replay arrival and run times, and let pods wait.")
    ] = False,
    scale: Annotated[
        float, typer.Option(help="With --timed: pods arrive this many times as fast.")
    ] = 1.0,
    hold: Annotated[
        float | None,
        typer.Option(
            metavar="LEVEL", help="With --timed: keep demand at this, where 1.0 is the cluster."
        ),
    ] = None,
    passes: Annotated[
        int,
        typer.Option(min=1, max=1000, help="With --hold: measure the trace this many times over."),
    ] = 1,
    quotas: Annotated[
        Path | None, typer.Option(metavar="FILE", help="With --timed: ElasticQuotas or Queues.")
    ] = None,
    movable: Annotated[
        bool, typer.Option("--movable", help="With --timed: pods may move unless they say no.")
    ] = False,
    move_after: _ExtenderSeconds = 300,
    moves_per_hour: Annotated[
        int, typer.Option(min=0, max=100_000, help="With --timed: as the extender's.")
    ] = 120,
    reserve_after: _ExtenderSeconds = 900,
    min_runtime: _ExtenderSeconds = 0,
    rebalance_after: _ExtenderSeconds = 120,
    spare_work_for: _ExtenderSeconds = 14_400,
    fair_share_half_life: Annotated[
        str, typer.Option(metavar="TIME", help="With --timed: as the extender's.")
    ] = "1d",
    move_cost: Annotated[
        int,
        typer.Option(
            min=0,
            max=MAX_SECONDS,
            metavar="SECONDS",
            help="With --timed: the work that a movable pod loses when it is evicted.",
        ),
    ] = 60,
    start_over: Annotated[
        bool, typer.Option("--start-over", help="With --timed: it loses all its work instead.")
    ] = False,
    plot: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Draw allocation against load, or against time."),
    ] = None,
    output: Output = Format.TEXT,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Replay a workload through the scheduler, and report how tightly it packs and who waits.

    With no files and no cluster, a built-in synthetic workload runs.
    """
    from gpuslice.cli.simulate.runs import Runs, policies_named
    from gpuslice.cli.simulate.sources import Sources
    from gpuslice.scheduling.patience import Patience
    from gpuslice.sim.timed.scenario import Scenario

    check_flags(command)
    if plot:
        check_plot(plot)
    runs = Runs(policies_named(policy or ["tight"]), range(seed, seed + seeds), output, plot)
    sources = Sources(nodes, pods, quotas, from_cluster, kubeconfig, context)
    if not timed:
        runs.untimed(sources.trace(), load, turnovers * departures)
        return
    scenario = Scenario(
        scale=scale,
        hold=hold,
        passes=passes,
        patience=Patience(
            reserve_after=reserve_after,
            move_after=move_after,
            moves_per_hour=moves_per_hour,
            min_runtime=min_runtime,
            rebalance_after=rebalance_after,
            spare_work_for=spare_work_for,
            half_life=parse_seconds(fair_share_half_life, "--fair-share-half-life"),
        ),
        movable=movable,
        move_cost=None if start_over else move_cost,
    )
    runs.timed(sources.workload(), scenario)
