from pathlib import Path
from typing import Annotated

import typer

from gpuslice.cli.options import Context, Kubeconfig
from gpuslice.runtime.address import Address


def ui(
    listen: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="Off loopback, it needs a password and TLS.")
    ] = "127.0.0.1:8470",
    password_file: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Ask for the password on its first line.")
    ] = None,
    allow_host: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Also answer to this host name. May be repeated."),
    ] = None,
    tls_dir: Annotated[
        Path | None, typer.Option(help="Serve HTTPS with the tls.crt and tls.key here.")
    ] = None,
    plain_http: Annotated[
        bool, typer.Option("--plain-http", help="Serve without TLS even off loopback.")
    ] = False,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Serve a read-only page of the cards, the waiting pods and the teams."""
    import os

    from yarl import URL

    from gpuslice.kube.api import connect
    from gpuslice.kube.kubeconfig import find_target
    from gpuslice.runtime.certificates import MountedCertificate, server_context
    from gpuslice.runtime.http import serve
    from gpuslice.runtime.logs import configure_logging
    from gpuslice.runtime.process import run_together, run_until_signalled
    from gpuslice.ui.access import Access, read_password
    from gpuslice.ui.app import page_app
    from gpuslice.ui.board import Board
    from gpuslice.ui.observer import Observer

    password = read_password(password_file) if password_file else None
    access = Access(
        Address.parse(listen),
        tuple(allow_host or ()),
        password,
        tls=tls_dir is not None,
        plain_http=plain_http,
    )
    tls = server_context() if tls_dir else None
    certificates = [MountedCertificate(tls_dir, tls)] if tls_dir and tls else []

    def announce(bound: Address) -> None:
        host = "localhost" if bound.host in ("", "0.0.0.0", "::") else bound.host
        url = f"{'https' if tls else 'http'}://{Address(host, bound.port)}{access.root}"
        typer.echo(f"The page is at {url} until Ctrl-C.")

    async def run() -> None:
        async with connect(kubeconfig, context, retries=0) as api:
            server = URL(find_target(kubeconfig, context, os.environ).cluster.server)
            board = Board()
            await run_together(
                Observer(api, board, context or server.host_port_subcomponent or "").run(),
                serve(page_app(board, access), access.listen, tls, announce),
                *(it.run() for it in certificates),
            )

    configure_logging("error")
    run_until_signalled(run())
