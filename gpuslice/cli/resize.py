"""`gpuslice resize`."""

from typing import TYPE_CHECKING, Annotated

import typer

from gpuslice.cli.options import Context, Kubeconfig, Namespace, ask_cluster
from gpuslice.domain.errors import UserError
from gpuslice.domain.text import printable

if TYPE_CHECKING:
    from gpuslice.kube.api import Api


def resize(
    pod: Annotated[str, typer.Argument(help="A running pod's NAME or NAMESPACE/NAME.")],
    memory: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Of each of its cards, such as 12Gi.")
    ] = None,
    core: Annotated[
        str | None, typer.Option(metavar="PERCENT", help="Of each of its cards' compute.")
    ] = None,
    container: Annotated[
        str, typer.Option("--container", "-c", help="Needed if several have slices.")
    ] = "",
    wait: Annotated[
        float,
        typer.Option(min=0, max=86_400, help="Seconds to wait for a granted size to take effect."),
    ] = 15,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Change a running pod's slice, with no restart."""
    from gpuslice.domain.memory_limit import parse_size
    from gpuslice.domain.request import RequestError
    from gpuslice.domain.resize import Wish, parse_core
    from gpuslice.reports.resize import request_resize

    if memory is None and core is None:
        raise UserError("give --memory, --core or both")
    try:
        size = 0 if memory is None else parse_size(memory)
        percent = 0 if core is None else parse_core(core)
    except RequestError as error:
        raise UserError(str(error)) from None
    own, _, name = pod.removeprefix("pod/").rpartition("/")
    if own and namespace and own != namespace:
        raise UserError(f"the pod is named with namespace {own}, and --namespace is {namespace}")
    wish = Wish(container=container, memory_bytes=size, core=percent)

    async def ask(api: "Api") -> str:
        return await request_resize(api, own or namespace or api.namespace, name, wish, wait)

    typer.echo(printable(ask_cluster(ask, kubeconfig, context)))
