from pathlib import Path
from typing import Annotated

import typer

from gpuslice.cli.options import Kubeconfig, Level, LogLevel, run_server
from gpuslice.domain.names import SCHEDULER_NAME
from gpuslice.domain.tokens import Tariff
from gpuslice.runtime.address import Address


def webhook(
    listen: Annotated[str, typer.Option(metavar="HOST:PORT")] = "127.0.0.1:9443",
    scheduler_name: Annotated[
        str, typer.Option(help="The scheduler to which GPU pods are sent.")
    ] = SCHEDULER_NAME,
    configuration: Annotated[
        str, typer.Option(help="The MutatingWebhookConfiguration whose CA bundle to keep.")
    ] = "gpuslice",
    tls_dir: Annotated[
        Path | None,
        typer.Option(help="Use the tls.crt and tls.key here, instead of making a certificate."),
    ] = None,
    token_resource: Annotated[
        str, typer.Option(help="The agents' token resource.")
    ] = Tariff.resource,
    token_weight: Annotated[
        int, typer.Option(help="The agents' tokens for 1% of a GPU.")
    ] = Tariff.weight,
    kubeconfig: Kubeconfig = None,
    log_level: LogLevel = Level.INFO,
) -> None:
    """Check and normalise the GPU requests of new pods."""
    from gpuslice_extender.webhook.service import WebhookSettings, run_webhook

    settings = WebhookSettings(
        listen=Address.parse(listen),
        scheduler_name=scheduler_name,
        configuration=configuration,
        tls_dir=tls_dir,
        tariff=Tariff(resource=token_resource, weight=token_weight),
    )
    run_server(lambda api: run_webhook(api, settings), kubeconfig, log_level)
