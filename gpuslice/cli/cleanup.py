from typing import Annotated

import typer

from gpuslice.cli.options import Context, Kubeconfig, ask_cluster
from gpuslice.domain.tokens import DEFAULT_RESOURCE, Tariff


def cleanup(
    quiet_seconds: Annotated[
        float, typer.Option(min=0, help="Stop once nothing has come back for this long.")
    ] = 25,
    token_resource: Annotated[
        str, typer.Option(help="What the agents called their token resource.")
    ] = DEFAULT_RESOURCE,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """After uninstalling, remove our Devices, node labels and node resources."""
    from gpuslice.runtime.logs import configure_logging
    from gpuslice_reconciler.cleanup import clean_up

    tariff = Tariff(resource=token_resource)
    configure_logging()
    ask_cluster(lambda api: clean_up(api, quiet_seconds, tariff.resource), kubeconfig, context)
