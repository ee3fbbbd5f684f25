"""`gpuslice cordon` and `gpuslice uncordon`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from gpuslice.cli.options import Context, Kubeconfig, ask_cluster
from gpuslice.domain.errors import UserError

if TYPE_CHECKING:
    from gpuslice.domain.inventory import Gpu
    from gpuslice.kube.api import Api

_Node = Annotated[str, typer.Argument(metavar="NODE")]
_Card = Annotated[
    str, typer.Argument(metavar="CARD", help="As status shows it: gpu-3, just 3, or its UUID.")
]


def cordon(
    node: _Node,
    card: _Card,
    reason: Annotated[str, typer.Option(help="Shown on the Device and the card's pods.")] = "",
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Give no new pod this card. Its pods keep running."""
    uuid = ask_cluster(lambda api: set_cordon(api, node, card, True, reason), kubeconfig, context)
    typer.echo(f"{uuid} on {node} cordoned")


def uncordon(
    node: _Node,
    card: _Card,
    clear_faults: Annotated[
        bool,
        typer.Option(
            "--clear-faults", help="Also forget its faults so far, or the card itself if removed."
        ),
    ] = False,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Put a card back in service, if it is healthy."""
    uuid = ask_cluster(
        lambda api: set_cordon(api, node, card, False, clear=clear_faults), kubeconfig, context
    )
    typer.echo(f"{uuid} on {node} uncordoned")


async def set_cordon(
    api: "Api", node: str, card: str, cordoned: bool, reason: str = "", clear: bool = False
) -> str:
    import secrets

    from gpuslice.domain.text import printable
    from gpuslice.kube.cordons import MAX_REASON_LENGTH, cordon_patch, cordons_in
    from gpuslice.kube.devices import DeviceError, inventory_of
    from gpuslice.kube.objects import Device, KubeObject
    from gpuslice.kube.resources import DEVICES, NODES
    from gpuslice.kube.salvage import decode_object

    if len(reason) > MAX_REASON_LENGTH:
        raise UserError(f"--reason has at most {MAX_REASON_LENGTH} characters")
    if (stored := await api.find(NODES, node)) is None:
        raise UserError(f"no node is called {node!r}")
    if (device := await api.find(DEVICES, node)) is None:
        raise UserError(f"node {node} has no Device; is the agent running there?")
    try:
        inventory = inventory_of(decode_object(device, Device))
    except DeviceError as error:
        raise UserError(f"the Device of node {node} cannot be read: {error}") from None
    if not inventory.served_by_agent:
        raise UserError(f"another program publishes the cards of node {node}, and has no cordon")
    cordons = cordons_in(decode_object(stored, KubeObject).metadata.annotations)
    # A cordon can outlive its card.
    uuid = card if card in cordons else find_card(inventory.gpus, card, node)
    earlier = cordons[uuid].cleared if uuid in cordons else ""
    patch = cordon_patch(uuid, cordoned, reason, secrets.token_hex(4) if clear else earlier)
    await api.patch(NODES, node, {"metadata": {"annotations": patch}})
    return printable(uuid)


def find_card(gpus: Sequence["Gpu"], card: str, node: str) -> str:
    name = card.lower()
    found = [
        gpu.uuid for gpu in gpus if name in (gpu.uuid.lower(), f"gpu-{gpu.minor}", str(gpu.minor))
    ]
    if len(found) > 1:
        raise UserError(f"several cards are called {card}; name one of {', '.join(found)}")
    if not found:
        cards = ", ".join(f"{gpu.minor} ({gpu.uuid})" for gpu in gpus) or "none"
        raise UserError(f"node {node} has no card {card[:80]!r}; it has {cards}")
    return found[0]
