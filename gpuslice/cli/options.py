"""Options that several commands share, and the way each reaches a cluster."""

from collections.abc import Callable, Coroutine
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer

if TYPE_CHECKING:
    from gpuslice.kube.api import Api

T = TypeVar("T")


class Format(StrEnum):
    TEXT = "text"
    JSON = "json"
    YAML = "yaml"


class Level(StrEnum):
    DEBUG = "debug"
    INFO = "info"
    WARNING = "warning"
    ERROR = "error"


Kubeconfig = Annotated[
    Path | None,
    typer.Option(help="Else KUBECONFIG, else ~/.kube/config, else in-cluster credentials."),
]
Context = Annotated[str | None, typer.Option(help="The kubeconfig context to use.")]
Namespace = Annotated[
    str | None, typer.Option("--namespace", "-n", help="By default, the context's namespace.")
]
Output = Annotated[Format, typer.Option("--output", "-o", help="The form of the answer.")]
LogLevel = Annotated[Level, typer.Option(help="The least severe log lines to write.")]
HostRoot = Annotated[
    Path | None,
    typer.Option(help="Where the host's / is mounted, to find its driver and its runtime."),
]
ProbeAddress = Annotated[
    str | None,
    typer.Option(
        "--listen", metavar="HOST:PORT", help="Serve /healthz, /readyz and /metrics here."
    ),
]
MetricsAuth = Annotated[
    bool | None,
    typer.Option(
        "--metrics-auth/--no-metrics-auth",
        help="Whether /metrics needs a token. By default it does, except on loopback.",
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
        # A server's loops retry by themselves, and its binds and leases must end on time.
        async with connect(kubeconfig, retries=0) as api:
            await server(api)

    configure_logging(log_level)
    run_until_signalled(connect_and_serve())


def ask_cluster(
    question: Callable[["Api"], Coroutine[Any, Any, T]],
    kubeconfig: Path | None,
    context: str | None,
) -> T:
    import asyncio

    from gpuslice.kube.api import connect

    async def connect_and_ask() -> T:
        async with connect(kubeconfig, context) as api:
            return await question(api)

    return asyncio.run(connect_and_ask())
