from pathlib import Path
from typing import Annotated

import typer

from gpuslice.cli.options import Kubeconfig, Level, LogLevel, run_server
from gpuslice.domain.errors import UserError
from gpuslice.domain.names import SCHEDULER_NAME
from gpuslice.domain.tokens import Tariff
from gpuslice.runtime.address import Address


def webhook(
    listen: Annotated[str, typer.Option(metavar="HOST:PORT")] = "127.0.0.1:9443",
    scheduler_name: Annotated[
        str, typer.Option(help="The scheduler to which GPU pods are sent.")
    ] = SCHEDULER_NAME,
    leave_scheduler: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Leave pods that name this scheduler alone. Repeatable."),
    ] = None,
    convert_nvidia_gpu: Annotated[
        bool,
        typer.Option(
            "--convert-nvidia-gpu",
            help="Convert nvidia.com/gpu, unless a pod or its namespace opts out.",
        ),
    ] = False,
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
    autoscaler: Annotated[
        bool, typer.Option("--autoscaler", help="Mark GPU pods for an extender that has this flag.")
    ] = False,
    kubeconfig: Kubeconfig = None,
    log_level: LogLevel = Level.INFO,
) -> None:
    """Check and normalise the GPU requests of new pods."""
    from gpuslice_extender.webhook.mutation import Rules
    from gpuslice_extender.webhook.service import WebhookSettings, run_webhook

    if scheduler_name in (leave_scheduler or ()):
        raise UserError(f"--leave-scheduler cannot be {scheduler_name}, where GPU pods are sent")
    rules = Rules(
        scheduler_name=scheduler_name,
        leave_schedulers=frozenset(leave_scheduler or ()),
        convert_nvidia_gpu=convert_nvidia_gpu,
        tariff=Tariff(resource=token_resource, weight=token_weight),
        autoscaler=autoscaler,
    )
    settings = WebhookSettings(
        listen=Address.parse(listen), rules=rules, configuration=configuration, tls_dir=tls_dir
    )
    run_server(lambda api: run_webhook(api, settings), kubeconfig, log_level)
