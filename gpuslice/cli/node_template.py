from enum import StrEnum
from typing import Annotated

import typer

from gpuslice.cli.options import Context, Kubeconfig, ask_cluster


class Provider(StrEnum):
    KARPENTER = "karpenter"
    AWS = "aws"
    AZURE = "azure"
    GCE = "gce"


def node_template(
    provider: Annotated[
        Provider,
        typer.Option(
            "--for", case_sensitive=False, help="Karpenter, or cluster-autoscaler on this cloud."
        ),
    ],
    cards: Annotated[
        str | None, typer.Argument(metavar="[MODEL:COUNT]", help="A node's cards, such as h100:8.")
    ] = None,
    node: Annotated[
        str | None, typer.Option(metavar="NAME", help="Read the cards from this node instead.")
    ] = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Print what an autoscaler must know of a GPU node before it has started one."""
    from gpuslice.cli.text import node_template as text
    from gpuslice.reports.autoscaling.node_template import template_of_node, template_of_type

    if cards and not node:
        template = template_of_type(cards)
    elif node and not cards:
        template = ask_cluster(lambda api: template_of_node(api, node), kubeconfig, context)
    else:
        raise typer.BadParameter("give either MODEL:COUNT, such as h100:8, or --node NAME")
    writers = {
        Provider.KARPENTER: text.karpenter,
        Provider.AWS: text.aws,
        Provider.AZURE: text.azure,
        Provider.GCE: text.gce,
    }
    typer.echo(writers[provider](template), nl=False)
