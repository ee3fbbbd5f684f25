from typing import TYPE_CHECKING, Annotated

import typer

from gpuslice.cli.options import Context, Format, Kubeconfig, Namespace, Output, ask_cluster
from gpuslice.domain.text import printable

if TYPE_CHECKING:
    from gpuslice.kube.api import Api
    from gpuslice.reports.history import History


def history(
    pod: Annotated[
        str | None,
        typer.Argument(help="NAME or NAMESPACE/NAME of a victim, or of the pod that it was for."),
    ] = None,
    namespace: Namespace = None,
    everywhere: Annotated[
        bool, typer.Option("--all-namespaces", "-A", help="Of every namespace.")
    ] = False,
    output: Output = Format.TEXT,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """List the pods that gpuslice has evicted: when, by which rule, and for whom."""
    from gpuslice.cli.output import show, show_data
    from gpuslice.cli.text.history import history_lines
    from gpuslice.reports.history import history_of_pod, read_history

    async def ask(api: "Api") -> "History":
        chosen = None if everywhere else namespace or api.namespace
        if pod is None:
            return await read_history(api, chosen)
        own, qualified, name = pod.rpartition("/")
        if not qualified:
            return await history_of_pod(api, chosen, name)
        return await history_of_pod(api, own, name, "" if everywhere else namespace or "")

    told = ask_cluster(ask, kubeconfig, context)
    if output is not Format.TEXT:
        show_data(told.evictions, output)
    elif told.evictions:
        show(told.evictions, output, history_lines)
    for note in told.notes:
        typer.echo(printable(note), err=True)
