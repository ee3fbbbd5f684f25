from pathlib import Path
from typing import Annotated

import typer

from gpuslice.cli.options import Kubeconfig, Level, LogLevel, run_server
from gpuslice.domain.demand import Policy
from gpuslice.runtime.address import Address


def extender(
    listen: Annotated[str, typer.Option(metavar="HOST:PORT")] = "127.0.0.1:8888",
    node_policy: Annotated[Policy, typer.Option(help="How to choose a node.")] = Policy.BINPACK,
    card_policy: Annotated[Policy, typer.Option(help="How to choose a card.")] = Policy.BINPACK,
    tls_dir: Annotated[
        Path | None,
        typer.Option(help="Serve mutual TLS with the tls.crt, tls.key and ca.crt here."),
    ] = None,
    kubeconfig: Kubeconfig = None,
    log_level: LogLevel = Level.INFO,
) -> None:
    """Filter, score and bind pods for a kube-scheduler."""
    from gpuslice.domain.placer import Placer
    from gpuslice_extender.service import Extender, ExtenderSettings

    settings = ExtenderSettings(listen=Address.parse(listen), tls_dir=tls_dir)
    placer = Placer(node_policy, card_policy)
    run_server(lambda api: Extender(api, placer, settings).run(), kubeconfig, log_level)
