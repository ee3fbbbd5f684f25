import sys
from fnmatch import fnmatchcase
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from gpuslice.cli.options import Context, Format, Kubeconfig, Output, ask_cluster
from gpuslice.domain.errors import UserError

if TYPE_CHECKING:
    from gpuslice.cli.reports.snapshot import Snapshot
    from gpuslice.cli.reports.usage import CardUse, Usage
    from gpuslice.kube.api import Api


def status(
    nodes: Annotated[
        list[str] | None, typer.Argument(metavar="[NODE]...", help="Names, or patterns with *.")
    ] = None,
    model: Annotated[
        str | None, typer.Option(help="Only cards of this model, such as A100.")
    ] = None,
    namespace: Annotated[
        str | None, typer.Option("--namespace", "-n", help="Only cards that its pods use.")
    ] = None,
    free: Annotated[bool, typer.Option("--free", help="Only cards with room.")] = False,
    unhealthy: Annotated[bool, typer.Option("--unhealthy", help="Only unhealthy cards.")] = False,
    every_card: Annotated[
        bool, typer.Option("--all", "-A", help="Show each card even in a large cluster.")
    ] = False,
    watch: Annotated[bool, typer.Option("--watch", "-w", help="Show each change.")] = False,
    output: Output = Format.TEXT,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Show each card, its pods, and what is still free."""
    from gpuslice.cli.reports.output import show
    from gpuslice.cli.reports.snapshot import follow_snapshots, read_snapshot
    from gpuslice.cli.reports.usage import usage_of
    from gpuslice.cli.reports.usage_text import usage_lines
    from gpuslice.domain.demand import CardFilter

    models = CardFilter(include_models=frozenset([model] if model else []))

    def wanted(node: str, card: "CardUse | None") -> bool:
        if nodes and not any(fnmatchcase(node, pattern) for pattern in nodes):
            return False
        if card is None:
            return not (model or namespace or free)
        return (
            models.accepts_model(card.model)
            and (not namespace or any(pod.namespace == namespace for pod in card.pods))
            and (not free or card.free_memory_bytes > 0)
            and not (unhealthy and card.healthy)
        )

    shown: list[Usage] = []

    def draw(snapshot: "Snapshot") -> None:
        usage = usage_of(snapshot, wanted)
        if [usage] == shown:
            return
        if watch and output is Format.TEXT and sys.stdout.isatty():
            typer.echo("\033[H\033[2J", nl=False)
        elif shown and output is not Format.JSON:
            typer.echo("---")
        shown[:] = [usage]
        show(usage, output, partial(usage_lines, every_card=every_card))

    async def report(api: "Api") -> None:
        snapshot = await read_snapshot(api)
        for pattern in nodes or ():
            if not any(fnmatchcase(name, pattern) for name in snapshot.nodes | snapshot.devices):
                raise UserError(f"no node is called {pattern[:253]!r}")
        draw(snapshot)
        if watch:
            await follow_snapshots(api, draw)

    ask_cluster(report, kubeconfig, context)
