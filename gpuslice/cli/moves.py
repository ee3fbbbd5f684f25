"""`gpuslice defrag` and `gpuslice drain`."""

import time
from functools import partial
from math import inf
from typing import TYPE_CHECKING, Annotated

import typer

from gpuslice.cli.cordon import find_card, set_cordon
from gpuslice.cli.options import Context, Format, Kubeconfig, Output, ask_cluster
from gpuslice.domain.errors import UserError
from gpuslice.domain.text import printable

if TYPE_CHECKING:
    from gpuslice.domain.site import Site
    from gpuslice.kube.api import Api
    from gpuslice.reports.snapshot import Snapshot

_TIMEOUT_SECONDS = 300
_HOW_LONG = "How long to wait for the pods to go."


def defrag(
    apply: Annotated[bool, typer.Option("--apply", help="Carry the plan out.")] = False,
    max_moves: Annotated[int, typer.Option(min=1, max=1000, help="Move no more pods.")] = 32,
    timeout: Annotated[
        int, typer.Option(min=1, metavar="SECONDS", help=_HOW_LONG)
    ] = _TIMEOUT_SECONDS,
    output: Output = Format.TEXT,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Show which moves would start waiting pods, or free whole cards and nodes."""
    from gpuslice.cli.mover import carry_out, metadata_of
    from gpuslice.cli.output import show
    from gpuslice.cli.text.moves import defrag_lines
    from gpuslice.kube.moves import show_reservation
    from gpuslice.reports.moves.plans import plan_defrag, read_for_moves

    async def run(api: "Api") -> None:
        plan = await plan_defrag(await read_for_moves(api), max_moves)
        show(plan, output, defrag_lines)
        if not apply:
            if plan.moves and output is Format.TEXT:
                typer.echo("Nothing has been moved. To do so, add --apply.")
            return
        for pod in plan.starts:
            await show_reservation(api, metadata_of(pod), pod.cards.site)
        deadline = time.monotonic() + timeout
        if left := await carry_out(api, plan.moves, deadline, partial(_say, output)):
            raise UserError(f"{left} of the {len(plan.moves)} pods did not move")

    ask_cluster(run, kubeconfig, context)


def drain(
    node: Annotated[str, typer.Argument(metavar="NODE")],
    card: Annotated[
        str | None, typer.Argument(metavar="[CARD]", help="gpu-3, just 3, or its UUID.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would be.")] = False,
    force: Annotated[
        bool, typer.Option("--force", help="Also evict pods that have no consent or no room.")
    ] = False,
    wait: Annotated[
        bool, typer.Option("--wait", help="Let running Jobs finish, and move only the rest.")
    ] = False,
    timeout: Annotated[
        int | None,
        typer.Option(
            min=1,
            metavar="SECONDS",
            help=_HOW_LONG,
            show_default=f"{_TIMEOUT_SECONDS}, or no limit with --wait",
        ),
    ] = None,
    output: Output = Format.TEXT,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Say whether the GPU pods of a node or card fit elsewhere. Then cordon it, and move them."""
    import asyncio

    from gpuslice.cli.mover import carry_out
    from gpuslice.cli.output import show
    from gpuslice.cli.text.moves import drain_lines, place_of
    from gpuslice.reports.moves.plans import Drain, plan_drain, read_for_moves
    from gpuslice.reports.status.reservations import bound_on

    async def look(api: "Api") -> tuple[Drain, bool]:
        """The plan, and whether any pod is there, even a terminating one."""
        state = await read_for_moves(api)
        site = _site(state.snapshot, node, card)
        return await plan_drain(state, site, wait=wait), any(bound_on(state.snapshot, site))

    def require_a_way(plan: Drain, outcome: str) -> None:
        if (stuck := sum(bool(it.objection) for it in plan.pods)) and not force:
            raise UserError(f"{stuck} pod(s) cannot be moved, so {outcome}; --force evicts them")

    async def run(api: "Api") -> None:
        (plan, _), say = await look(api), partial(_say, output)
        show(plan, output, drain_lines)
        require_a_way(plan, "nothing was changed")
        if dry_run:
            return
        undo = await _cordon(api, node, card)
        deadline = time.monotonic() + (timeout or (inf if wait else _TIMEOUT_SECONDS))
        say(f"{place_of(plan)} is cordoned; to undo that, run {undo}")
        occupied = True
        while occupied:  # A pod may have arrived before the cordon took effect.
            require_a_way(plan, "it is not empty")
            pods = [*plan.pods, *plan.gang_members]
            if await carry_out(api, pods, deadline, say) or time.monotonic() > deadline:
                raise UserError(f"{place_of(plan)} is not empty, and stays cordoned")
            await asyncio.sleep(1)
            plan, occupied = await look(api)
        say(f"{place_of(plan)} is drained")

    ask_cluster(run, kubeconfig, context)


def _site(snapshot: "Snapshot", node: str, card: str | None) -> "Site":
    from gpuslice.domain.site import Site

    if node not in snapshot.nodes:
        raise UserError(f"no node is called {node[:253]!r}")
    state = snapshot.state(node)
    if fault := state.device_fault or state.allocation_fault:
        raise UserError(f"it is not known which pods have the cards of node {node}: {fault}")
    return Site(node, () if card is None else (find_card(state.gpus, card, node),))


async def _cordon(api: "Api", node: str, card: str | None) -> str:
    """Returns the command that undoes it."""
    from gpuslice.kube.resources import NODES

    if card is None:
        await api.patch(NODES, node, {"spec": {"unschedulable": True}})
        return f"kubectl uncordon {node}"
    return f"gpuslice uncordon {node} {await set_cordon(api, node, card, True, 'drained')}"


def _say(output: Format, line: str) -> None:
    typer.echo(printable(line), err=output is not Format.TEXT)
