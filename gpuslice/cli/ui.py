from pathlib import Path
from typing import Annotated

import typer

from gpuslice.cli.options import Context, Kubeconfig
from gpuslice.runtime.address import Address


def ui(
    listen: Annotated[
        str,
        typer.Option(metavar="HOST:PORT", help="Off loopback, it needs a password or a sign-in."),
    ] = "127.0.0.1:8470",
    password_file: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Ask for the password on its first line.")
    ] = None,
    sign_in: Annotated[
        bool,
        typer.Option(
            "--sign-in", help="Ask for a token of the cluster, and show what its user may."
        ),
    ] = False,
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
    cluster_name: Annotated[
        str | None, typer.Option(metavar="TEXT", help="What the page calls the cluster.")
    ] = None,
    namespace: Annotated[
        str | None,
        typer.Option(
            "--namespace", "-n", help="Open on this namespace's pods, not on the cluster."
        ),
    ] = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Serve a read-only page of the cards, the waiting pods, the teams and the evictions."""
    import os
    from datetime import timedelta

    from yarl import URL

    from gpuslice.domain.errors import UserError
    from gpuslice.kube.api import connect
    from gpuslice.kube.kubeconfig import find_target
    from gpuslice.runtime.certificates import MountedCertificate, self_signed, server_context
    from gpuslice.runtime.logs import configure_logging
    from gpuslice.runtime.process import run_together, run_until_signalled
    from gpuslice.ui.access import Access, read_password
    from gpuslice.ui.server import run_page

    if sign_in and namespace:
        raise UserError("with --sign-in, each person's rights choose the namespace, and -n cannot")
    password = read_password(password_file) if password_file else None
    access = Access(
        Address.parse(listen),
        tuple(allow_host or ()),
        password,
        tls=tls_dir is not None,
        plain_http=plain_http,
        sign_in=sign_in,
    )
    tls = server_context() if tls_dir or access.makes_certificate else None
    if tls and access.makes_certificate:
        # Safari takes none that lasts longer.
        self_signed(frozenset(["localhost", "127.0.0.1"]), timedelta(days=820)).load_into(tls)
    certificates = [MountedCertificate(tls_dir, tls)] if tls_dir and tls else []

    def announce(bound: Address) -> None:
        host = "localhost" if bound.host in ("", "0.0.0.0", "::") else bound.host
        url = f"{'https' if tls else 'http'}://{Address(host, bound.port)}{access.root}"
        typer.echo(f"The page is at {url} until Ctrl-C.")

    async def run() -> None:
        async with connect(kubeconfig, context, retries=0) as api:
            server = URL(find_target(kubeconfig, context, os.environ).cluster.server)
            # In a pod, the server's address is the same in every cluster.
            name = cluster_name or context or ("" if sign_in else server.host_port_subcomponent)
            await run_together(
                run_page(api, access, name or "", namespace, tls, announce),
                *(it.run() for it in certificates),
            )

    configure_logging("info" if sign_in else "error")
    run_until_signalled(run())
