"""Options that several commands share, and the way each runs a server."""

from collections.abc import Callable, Coroutine
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from gpuslice.kube.api import Api


class Level(StrEnum):
    DEBUG = "debug"
    INFO = "info"
    WARNING = "warning"
    ERROR = "error"


Kubeconfig = Annotated[
    Path | None,
    typer.Option(help="Else KUBECONFIG, else in-cluster credentials, else ~/.kube/config."),
]
LogLevel = Annotated[Level, typer.Option(help="The least severe log lines to write.")]
ProbeAddress = Annotated[
    str | None,
    typer.Option(
        "--listen", metavar="HOST:PORT", help="Serve /healthz, /readyz and /metrics here."
    ),
]


def run_server(
    server: Callable[["Api"], Coroutine[Any, Any, None]], kubeconfig: Path | None, log_level: Level
) -> None:
    # Imported here so that --help and shell completion stay quick.
    from gpuslice.kube.api import connect
    from gpuslice.runtime.logs import configure_logging
    from gpuslice.runtime.process import run_until_signalled

    async def connect_and_serve() -> None:
        async with connect(kubeconfig) as api:
            await server(api)

    configure_logging(log_level)
    run_until_signalled(connect_and_serve())
