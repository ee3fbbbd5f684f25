from gpuslice.cli.options import Kubeconfig, Level, LogLevel, ProbeAddress, run_server
from gpuslice.runtime.address import Address


def reporter(
    listen: ProbeAddress = None, kubeconfig: Kubeconfig = None, log_level: LogLevel = Level.INFO
) -> None:
    """Keep a GpuReport in each namespace, for users who may not read the whole cluster."""
    from gpuslice.reports.own.reporter import run_reporter

    address = Address.parse(listen) if listen else None
    run_server(lambda api: run_reporter(api, address), kubeconfig, log_level)
