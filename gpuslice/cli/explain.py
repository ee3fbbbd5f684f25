import sys
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gpuslice.cli.options import Context, Format, Kubeconfig, Namespace, Output, ask_cluster
from gpuslice.domain.errors import UserError
from gpuslice.domain.text import printable

if TYPE_CHECKING:
    from gpuslice.kube.api import Api
    from gpuslice.reports.explain.subjects import Answer

# What kubectl takes from a directory.
_SUFFIXES = (".json", ".yaml", ".yml")


def explain(
    pod: Annotated[
        str | None,
        typer.Argument(help="A pod's NAME or NAMESPACE/NAME, or KIND/NAME such as job/train."),
    ] = None,
    filename: Annotated[
        list[Path] | None,
        typer.Option(
            "--filename", "-f", help="A manifest, a directory of them, or - for stdin. Repeatable."
        ),
    ] = None,
    add_node: Annotated[
        list[str] | None,
        typer.Option(
            metavar="MODEL:COUNT", help="Imagine one more node, such as h100:8. Repeatable."
        ),
    ] = None,
    without_node: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Imagine this node gone. Repeatable.")
    ] = None,
    namespace: Namespace = None,
    output: Output = Format.TEXT,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Say where a pod would go, or why it waits and what would help.

    With only --add-node or --without-node, say which pods would then run, and which would not.
    """
    from gpuslice.cli.output import show, show_data
    from gpuslice.cli.text.explain import change_lines, explanation_lines
    from gpuslice.reports.explain.change import Change
    from gpuslice.reports.explain.manifests import read_manifest
    from gpuslice.reports.explain.subjects import explain_change, explain_manifest, explain_named
    from gpuslice.reports.own.explaining import explain_own
    from gpuslice.reports.own.reading import whole_or_own

    change = Change(add_node or (), without_node or ())
    subjects = (pod is not None) + bool(filename)
    if subjects > 1 or not (subjects or change):
        raise UserError("give either the name of a pod or -f FILE")
    files = {it: text for path in dict.fromkeys(filename or ()) for it, text in _read_files(path)}
    manifest = read_manifest(files) if files else None

    async def ask_whole(api: "Api") -> "Answer":
        if manifest:
            return await explain_manifest(api, manifest, namespace or api.namespace, change)
        if pod is None:
            return await explain_change(api, change)
        return await explain_named(api, pod, namespace or api.namespace, change)

    async def ask_own(api: "Api") -> "Answer":
        if pod is None or change:
            raise UserError(
                "to try what does not exist yet, you must be able to list the cluster's Devices, "
                "nodes and pods; gpuslice status shows the sizes that would start now, and "
                "gpuslice explain POD says why a pod waits"
            )
        return await explain_own(api, pod, namespace or api.namespace)

    answer = ask_cluster(partial(whole_or_own, ask_whole, ask_own), kubeconfig, context)
    if output is Format.TEXT:
        show(answer, output, explanation_lines if subjects else change_lines)
        return
    show_data(answer.explanations, output)
    for sentence in answer.skipped:
        typer.echo(printable(sentence), err=True)


def _read_files(path: Path) -> list[tuple[str, bytes]]:
    try:
        if str(path) == "-" or not path.is_dir():
            return [(str(path), _read(path))]
        files = sorted(it for it in path.iterdir() if it.suffix in _SUFFIXES and not it.is_dir())
        if not files:
            raise UserError(f"{path} has no file that ends in {', '.join(_SUFFIXES)}")
        return [(str(file), _read(file)) for file in files]
    except OSError as error:
        raise UserError(f"cannot read {error.filename or path}: {error.strerror}") from None


def _read(path: Path) -> bytes:
    from gpuslice.formats.yaml_reader import YamlLimits

    with sys.stdin.buffer if str(path) == "-" else path.open("rb") as file:
        return file.read(YamlLimits().size + 1)
