from typing import Annotated

import typer

from gpuslice.cli.options import Kubeconfig, Level, LogLevel, ProbeAddress, run_server
from gpuslice.kube.resources import parse_reference
from gpuslice.runtime.address import Address


def reconciler(
    config_map: Annotated[
        str, typer.Option(metavar="NAMESPACE/NAME", help="Sync settings; it need not exist.")
    ] = "koordinator-system/slo-controller-config",
    lease: Annotated[
        str, typer.Option(metavar="NAMESPACE/NAME", help="Replicas elect a leader by this Lease.")
    ] = "kube-system/gpuslice-reconciler",
    partition_batch_seconds: Annotated[
        float, typer.Option(help="Plan partitions once no new pod has waited for this long.")
    ] = 2,
    partition_idle_seconds: Annotated[
        float, typer.Option(help="A partitioned card unused for this long returns to slices.")
    ] = 300,
    partition_stuck_seconds: Annotated[
        float, typer.Option(help="Plan around a node that takes longer than this over a plan.")
    ] = 120,
    autoscaler: Annotated[
        bool,
        typer.Option(
            "--autoscaler",
            help="Show cluster-autoscaler that nodes with an accelerator label are ready.",
        ),
    ] = False,
    listen: ProbeAddress = None,
    kubeconfig: Kubeconfig = None,
    log_level: LogLevel = Level.INFO,
) -> None:
    """Turn Devices into node resources and labels, and plan partitions for waiting pods."""
    from gpuslice_reconciler.partitioning.controller import PartitionTimes
    from gpuslice_reconciler.service import ReconcilerSettings, run_reconciler

    settings = ReconcilerSettings(
        config_map=parse_reference(config_map),
        lease=parse_reference(lease),
        listen=Address.parse(listen) if listen else None,
        partitioning=PartitionTimes(
            batch_seconds=partition_batch_seconds,
            idle_seconds=partition_idle_seconds,
            stuck_seconds=partition_stuck_seconds,
        ),
        autoscaler=autoscaler,
    )
    run_server(lambda api: run_reconciler(api, settings), kubeconfig, log_level)
