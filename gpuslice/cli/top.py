from enum import StrEnum
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from gpuslice.cli.options import Context, Format, Kubeconfig, Output, ask_cluster

if TYPE_CHECKING:
    from gpuslice.kube.api import Api
    from gpuslice.reports.usage.metering import Metering


class Grouping(StrEnum):
    POD = "pod"
    NAMESPACE = "namespace"
    CARD = "card"
    NODE = "node"


def top(
    nodes: Annotated[
        list[str] | None, typer.Argument(metavar="NODE", help="Names, or patterns with *.")
    ] = None,
    by: Annotated[Grouping, typer.Option(help="What each row adds up.")] = Grouping.POD,
    namespace: Annotated[
        str | None, typer.Option("--namespace", "-n", help="Only its pods.")
    ] = None,
    idle: Annotated[bool, typer.Option("--idle", help="Only idle slices.")] = False,
    idle_after: Annotated[
        str, typer.Option(metavar="TIME", help="How long without compute makes a slice idle.")
    ] = "15m",
    output: Output = Format.TEXT,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Show what slices use now, beside what they were granted."""
    from gpuslice.cli.output import show
    from gpuslice.cli.text.top import top_lines
    from gpuslice.domain.duration import parse_duration
    from gpuslice.domain.errors import UserError
    from gpuslice.kube.agents import Agents
    from gpuslice.reports.own.reading import metering_in, notes_on, read_report, whole_or_own
    from gpuslice.reports.snapshot import read_snapshot
    from gpuslice.reports.status.cards import Selection
    from gpuslice.reports.usage.metering import read_metering
    from gpuslice.reports.usage.top import top_of

    if not (seconds := parse_duration(idle_after, "--idle-after")):
        raise UserError("--idle-after must be at least 1s")
    wanted = Selection(tuple(nodes or ()))

    async def read_whole(api: "Api") -> "tuple[Metering, list[str]]":
        snapshot = await read_snapshot(api)
        wanted.require_nodes(snapshot)
        used = {
            pod.spec.node_name
            for pod in snapshot.pods.values()
            if namespace in (None, pod.metadata.namespace)
        }
        asked = [name for name in snapshot.devices if name in used and wanted.has_node(name)]
        return await read_metering(Agents(api), snapshot, nodes=asked, idle_after=seconds), []

    async def read_own(api: "Api") -> "tuple[Metering, list[str]]":
        report = await read_report(api, namespace or api.namespace)
        return metering_in(report, wanted, seconds), notes_on(report)

    metering, notes = ask_cluster(partial(whole_or_own, read_whole, read_own), kubeconfig, context)
    show(top_of(metering, by.value, seconds, namespace, idle), output, top_lines)
    for note in notes:
        typer.echo(f"gpuslice: {note}", err=True)
