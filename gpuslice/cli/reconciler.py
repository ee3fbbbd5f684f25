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
    listen: ProbeAddress = None,
    kubeconfig: Kubeconfig = None,
    log_level: LogLevel = Level.INFO,
) -> None:
    """Turn Devices into node resources and labels."""
    from gpuslice_reconciler.service import ReconcilerSettings, run_reconciler

    settings = ReconcilerSettings(
        config_map=parse_reference(config_map),
        lease=parse_reference(lease),
        listen=Address.parse(listen) if listen else None,
    )
    run_server(lambda api: run_reconciler(api, settings), kubeconfig, log_level)
