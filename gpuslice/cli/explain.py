import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gpuslice.cli.options import Context, Format, Kubeconfig, Namespace, Output, ask_cluster
from gpuslice.domain.errors import UserError

if TYPE_CHECKING:
    from gpuslice.kube.api import Api
    from gpuslice.reports.explanation import Explanation


def explain(
    pod: Annotated[str | None, typer.Argument(help="NAME, pod/NAME or NAMESPACE/NAME.")] = None,
    filename: Annotated[
        Path | None,
        typer.Option("--filename", "-f", help="A manifest not yet submitted, or - for stdin."),
    ] = None,
    namespace: Namespace = None,
    output: Output = Format.TEXT,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Say where a pod would go, or why it waits and what would help."""
    from gpuslice.cli.output import show
    from gpuslice.cli.text.explain import explanation_lines
    from gpuslice.reports.manifests import workloads_in
    from gpuslice.reports.subjects import explain_pod, explain_workloads

    if (pod is None) == (filename is None):
        raise UserError("give either the name of a pod or -f FILE")
    workloads = workloads_in(_read(filename), str(filename)) if filename else []

    async def ask(api: "Api") -> "list[Explanation]":
        if pod is None:
            return await explain_workloads(api, workloads, namespace or api.namespace)
        prefix, _, name = pod.rpartition("/")
        if not name:
            raise UserError("the name of the pod is empty")
        own = "" if prefix in ("pod", "pods", "po") else prefix
        return [await explain_pod(api, own or namespace or api.namespace, name)]

    show(ask_cluster(ask, kubeconfig, context), output, explanation_lines)


def _read(path: Path) -> bytes:
    from gpuslice.domain.yaml_reader import YamlLimits

    try:
        with sys.stdin.buffer if str(path) == "-" else path.open("rb") as file:
            return file.read(YamlLimits().size + 1)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
