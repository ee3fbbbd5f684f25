from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from gpuslice.cli.options import Context, Format, Kubeconfig, Output, ask_cluster

if TYPE_CHECKING:
    from gpuslice.kube.api import Api
    from gpuslice.reports.snapshot import Snapshot
    from gpuslice.reports.status.cards import Usage

# Between two looks at a GpuReport.
_POLL_SECONDS = 3


def status(
    nodes: Annotated[
        list[str] | None, typer.Argument(metavar="NODE", help="Names, or patterns with *.")
    ] = None,
    model: Annotated[
        str | None, typer.Option(help="Only cards of this model, such as A100.")
    ] = None,
    namespace: Annotated[
        str | None, typer.Option("--namespace", "-n", help="Only cards that its pods use.")
    ] = None,
    free: Annotated[bool, typer.Option("--free", help="Only cards with room.")] = False,
    unhealthy: Annotated[
        bool, typer.Option("--unhealthy", help="Only unhealthy or cordoned cards.")
    ] = False,
    every_card: Annotated[
        bool, typer.Option("--all", "-A", help="Show each card even in a large cluster.")
    ] = False,
    watch: Annotated[bool, typer.Option("--watch", "-w", help="Show each change.")] = False,
    output: Output = Format.TEXT,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Show each card, its pods, and what is still free.

    With the rights of one namespace, show its cards and its team, and what would start now.
    """
    import asyncio
    import dataclasses

    from rich.console import Console

    from gpuslice.cli.output import show
    from gpuslice.cli.text.prospects import with_prospect_lines
    from gpuslice.cli.text.status import usage_lines
    from gpuslice.domain.text import printable
    from gpuslice.reports.own import reading
    from gpuslice.reports.own.ceilings import read_ceilings
    from gpuslice.reports.snapshot import PAST_USE, follow_snapshots, read_snapshot
    from gpuslice.reports.status.cards import Selection, usage_of
    from gpuslice.runtime.logs import configure_logging

    wanted = Selection(tuple(nodes or ()), model, namespace, free, unhealthy)
    console = Console()
    shown: list[object] = []

    def draw(usage: "Usage", chosen: Selection, *, has_gpus: bool) -> None:
        if [news := reading.without_age(usage)] == shown:
            return
        if watch and output is Format.TEXT and console.is_terminal:
            console.clear()
        elif shown and output is not Format.JSON:
            typer.echo("---")
        shown[:] = [news]
        lines = partial(usage_lines, every_card=every_card, wanted=chosen, has_gpus=has_gpus)
        show(usage, output, partial(with_prospect_lines, lines))

    async def report_whole(api: "Api") -> None:
        snapshot = await read_snapshot(api)
        wanted.require_nodes(snapshot)
        waits = await reading.recent_waits(api, snapshot, namespace) if namespace else []
        ceilings = await read_ceilings(api, namespace) if namespace else {}

        def draw_whole(snapshot: "Snapshot") -> None:
            usage = usage_of(snapshot, wanted)
            if namespace:
                usage = reading.with_offers(usage, snapshot, namespace, waits, ceilings)
            has_gpus = any(snapshot.state(name).gpus for name in snapshot.devices)
            draw(usage, wanted, has_gpus=has_gpus)

        draw_whole(snapshot)
        if snapshot.past_use_fault or PAST_USE in snapshot.forbidden:
            why = printable(snapshot.past_use_fault) or f"you may not list {PAST_USE}"
            typer.echo(f"gpuslice: the fair shares leave out the past, as {why}", err=True)
        if watch:
            configure_logging("warning")
            await follow_snapshots(api, draw_whole)

    async def report_own(api: "Api") -> None:
        own = namespace or api.namespace
        chosen = dataclasses.replace(wanted, namespace=own)
        while True:
            draw(
                reading.usage_in(await reading.read_report(api, own), chosen), chosen, has_gpus=True
            )
            if not watch:
                return
            await asyncio.sleep(_POLL_SECONDS)

    ask_cluster(partial(reading.whole_or_own, report_whole, report_own), kubeconfig, context)
