from typing import Annotated

import typer

from gpuslice.kube.resources import parse_reference


def scheduler_config(
    extender_url: Annotated[
        str, typer.Option(metavar="URL", help="Where the scheduler reaches the extender.")
    ] = "http://127.0.0.1:8888",
    lease: Annotated[
        str | None,
        typer.Option(metavar="NAMESPACE/NAME", help="Elect a leader among replicas by this Lease."),
    ] = None,
    tls_dir: Annotated[
        str | None,
        typer.Option(
            metavar="PATH", help="The scheduler's tls.crt, tls.key and ca.crt, for https."
        ),
    ] = None,
) -> None:
    """Print the configuration of a kube-scheduler that uses the extender."""
    import yaml

    from gpuslice_extender.scheduler_config import scheduler_config as build

    config = build(extender_url, lease=parse_reference(lease) if lease else None, tls_dir=tls_dir)
    typer.echo(yaml.safe_dump(config, sort_keys=False), nl=False)
