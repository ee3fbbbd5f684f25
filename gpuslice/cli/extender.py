from pathlib import Path
from typing import Annotated

import typer

from gpuslice.cli.options import Kubeconfig, Level, LogLevel, MetricsAuth, run_server
from gpuslice.domain.demand import Policy
from gpuslice.domain.duration import parse_seconds
from gpuslice.kube.resources import parse_reference
from gpuslice.runtime.address import Address


def extender(
    listen: Annotated[str, typer.Option(metavar="HOST:PORT")] = "127.0.0.1:8888",
    node_policy: Annotated[Policy, typer.Option(help="How to choose a node.")] = Policy.TIGHT,
    card_policy: Annotated[Policy, typer.Option(help="How to choose a card.")] = Policy.TIGHT,
    tls_dir: Annotated[
        Path | None,
        typer.Option(help="Serve mutual TLS with the tls.crt, tls.key and ca.crt here."),
    ] = None,
    scheduler_lease: Annotated[
        str | None,
        typer.Option(
            metavar="NAMESPACE/NAME",
            help="Act only while the scheduler beside us holds this Lease.",
        ),
    ] = None,
    scheduler_host: Annotated[
        str | None, typer.Option(help="That scheduler's host name, if it is not ours.")
    ] = None,
    probe_listen: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", help="Also serve the probes and metrics, alone, here."),
    ] = None,
    metrics_auth: MetricsAuth = None,
    reserve_after: Annotated[
        int,
        typer.Option(
            min=0, metavar="SECONDS", help="Let room drain for a pod that has waited. 0 is off."
        ),
    ] = 900,
    move_after: Annotated[
        int,
        typer.Option(
            min=0, metavar="SECONDS", help="Move other pods for one that has waited. 0 is off."
        ),
    ] = 300,
    moves_per_hour: Annotated[
        int, typer.Option(min=0, max=100_000, help="The most pods that are moved for others.")
    ] = 120,
    release_after: Annotated[
        int,
        typer.Option(
            min=0, metavar="SECONDS", help="Evict a gang that is stuck part-bound. 0 is off."
        ),
    ] = 120,
    min_runtime: Annotated[
        int,
        typer.Option(
            min=0,
            metavar="SECONDS",
            help="Evict no pod that has run for less. A team can override it.",
        ),
    ] = 0,
    rebalance_after: Annotated[
        int,
        typer.Option(
            min=0,
            metavar="SECONDS",
            help="Have teams far over their fair share give cards back. 0 is off.",
        ),
    ] = 120,
    spare_work_for: Annotated[
        int,
        typer.Option(
            min=0,
            metavar="SECONDS",
            help="Let a pod wait so long for others to end, to spare long work. 0 is off.",
        ),
    ] = 14_400,
    fair_share_half_life: Annotated[
        str,
        typer.Option(
            metavar="TIME", help="How fast a team's past use fades, such as 12h. 0 is no memory."
        ),
    ] = "1d",
    autoscaler: Annotated[
        bool,
        typer.Option(
            "--autoscaler",
            help="Have cluster-autoscaler or Karpenter add and remove nodes by cards.",
        ),
    ] = False,
    dedicated_scheduler: Annotated[
        bool,
        typer.Option(
            "--dedicated-scheduler",
            help="The scheduler is set up as the chart's, so some pods may pass its queue.",
        ),
    ] = False,
    kubeconfig: Kubeconfig = None,
    log_level: LogLevel = Level.INFO,
) -> None:
    """Filter, score and bind pods for a kube-scheduler."""
    from gpuslice.scheduling.patience import Patience
    from gpuslice.scheduling.placer import Placer
    from gpuslice_extender.service import Extender, ExtenderSettings

    settings = ExtenderSettings(
        listen=Address.parse(listen),
        tls_dir=tls_dir,
        probe_listen=Address.parse(probe_listen) if probe_listen else None,
        metrics_auth=metrics_auth,
        scheduler_lease=parse_reference(scheduler_lease) if scheduler_lease else None,
        scheduler_host=scheduler_host,
        patience=Patience(
            reserve_after,
            release_after,
            move_after,
            moves_per_hour,
            min_runtime,
            rebalance_after,
            spare_work_for,
            half_life=parse_seconds(fair_share_half_life, "--fair-share-half-life"),
        ),
        autoscaler=autoscaler,
        dedicated=dedicated_scheduler,
    )
    placer = Placer(node_policy, card_policy)
    run_server(lambda api: Extender(api, placer, settings).run(), kubeconfig, log_level)
