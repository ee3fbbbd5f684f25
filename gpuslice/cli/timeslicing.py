"""`gpuslice timeslicing`."""

import re
from typing import TYPE_CHECKING, Annotated

import typer

from gpuslice.cli.options import Context, Kubeconfig, ask_cluster
from gpuslice.domain.errors import UserError

if TYPE_CHECKING:
    from gpuslice.kube.api import Api

_KEY = re.compile(r"[A-Za-z0-9]([-\w.]{0,61}[A-Za-z0-9])?", re.ASCII)


def timeslicing(
    replicas: Annotated[int, typer.Option(metavar="N", help="How many pods share each card.")],
    rename: Annotated[
        bool, typer.Option("--rename", help="Advertise the replicas as nvidia.com/gpu.shared.")
    ] = False,
    allow_several: Annotated[
        bool, typer.Option("--allow-several", help="Let a container ask for more than one.")
    ] = False,
    apply: Annotated[
        bool, typer.Option("--apply", help="Write it to the ConfigMap, keeping its other keys.")
    ] = False,
    config_map: Annotated[
        str, typer.Option(metavar="NAMESPACE/NAME", help="The ConfigMap that agents read.")
    ] = "kube-system/gpuslice-sharing",
    key: Annotated[
        str, typer.Option(help="Its key. Nodes that name no other by label use 'default'.")
    ] = "default",
    kubeconfig: Kubeconfig = None,
    context: Context = None,
) -> None:
    """Print a time-slicing config, for the agent or for NVIDIA's device plugin."""
    from gpuslice.formats.sharing_config import MAX_REPLICAS, time_slicing_config
    from gpuslice.kube.resources import parse_reference

    if not 2 <= replicas <= MAX_REPLICAS:
        raise UserError(f"--replicas must be from 2 to {MAX_REPLICAS}")
    if not _KEY.fullmatch(key):
        raise UserError(f"--key: {key[:80]!r} cannot be a label's value, so no node could pick it")
    namespace, name = parse_reference(config_map)
    text = time_slicing_config(replicas, rename=rename, one_only=not allow_several)
    if apply:
        done = ask_cluster(
            lambda api: _store(api, namespace, name, {key: text}), kubeconfig, context
        )
        typer.echo(f"ConfigMap {config_map} {done}, with this as its key {key}:", err=True)
    typer.echo(text, nl=False)


async def _store(api: "Api", namespace: str, name: str, data: dict[str, str]) -> str:
    from gpuslice.kube.api import ApiError
    from gpuslice.kube.resources import CONFIG_MAPS

    if await api.find(CONFIG_MAPS, name, namespace) is None:
        try:
            await api.create(CONFIG_MAPS, {"metadata": {"name": name}, "data": data}, namespace)
            return "created"
        except ApiError as error:
            if error.status != 409:
                raise
    await api.patch(CONFIG_MAPS, name, {"data": data}, namespace)
    return "updated"
