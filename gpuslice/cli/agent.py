"""`gpuslice agent`."""

from pathlib import Path
from typing import Annotated

import typer

from gpuslice.cli.options import Kubeconfig, Level, LogLevel, ProbeAddress, run_server


def agent(
    node_name: Annotated[
        str, typer.Option(envvar="NODE_NAME", help="The Node that this machine is.")
    ],
    kubelet_dir: Annotated[
        Path, typer.Option(help="Holds the kubelet's device-plugins and pod-resources.")
    ] = Path("/var/lib/kubelet"),
    simulate: Annotated[
        str | None,
        typer.Option(
            metavar="MODEL:COUNT", help="Offer simulated cards, such as t4:1,a100-80gb:8."
        ),
    ] = None,
    simulate_conditions: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Faults and processes on the simulated cards."),
    ] = None,
    state_dir: Annotated[
        Path | None,
        typer.Option(help="Holds the agent's files. By default, gpuslice in --kubelet-dir."),
    ] = None,
    scan_seconds: Annotated[float, typer.Option(help="How often the cards are read.")] = 5,
    ignore_xids: Annotated[
        str, typer.Option(metavar="LIST", help="XIDs that say nothing of a card's health.")
    ] = "13,31,43,45,68,109",
    recovery_seconds: Annotated[
        float, typer.Option(help="How long a card must be quiet after a passing fault.")
    ] = 300,
    device_list_strategy: Annotated[
        str,
        typer.Option(
            metavar="LIST",
            help="How cards are handed over: envvar, volume-mounts, cdi-annotations or cdi-cri, "
            "or several with commas.",
        ),
    ] = "envvar",
    pass_device_specs: Annotated[
        bool, typer.Option("--pass-device-specs", help="Also pass the /dev/nvidia* nodes.")
    ] = False,
    dev_root: Annotated[
        Path, typer.Option(help="The host directory that holds the driver's dev/.")
    ] = Path("/"),
    cdi_kind: Annotated[
        str, typer.Option(metavar="VENDOR/CLASS", help="The kind in the node's CDI spec.")
    ] = "k8s.device-plugin.nvidia.com/gpu",
    config: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="A config in the format of NVIDIA's device plugin."),
    ] = None,
    config_map: Annotated[
        str,
        typer.Option(
            metavar="NAMESPACE/NAME", help="Such configs, if no --config. Need not exist."
        ),
    ] = "kube-system/gpuslice-sharing",
    drain_seconds: Annotated[
        float, typer.Option(help="How long a card waits for binds before it leaves the slices.")
    ] = 20,
    nvidia_plugin_label: Annotated[
        str | None,
        typer.Option(
            metavar="KEY=VALUE",
            help="Let NVIDIA's plugin advertise MIG instances, and restart its pod, which has "
            "this label, when they change.",
        ),
    ] = None,
    nvidia_plugin_seconds: Annotated[
        float, typer.Option(help="How long that pod may take to come back.")
    ] = 60,
    listen: ProbeAddress = None,
    kubeconfig: Kubeconfig = None,
    log_level: LogLevel = Level.INFO,
) -> None:
    """Publish this node's GPUs, and hand each container its slice."""
    from gpuslice.kube.resources import parse_reference
    from gpuslice.runtime.address import Address
    from gpuslice_nodeagent.agent import run_agent
    from gpuslice_nodeagent.health.faults import HealthPolicy, parse_xids
    from gpuslice_nodeagent.settings import AgentSettings, HandOver, parse_strategies

    settings = AgentSettings(
        node_name=node_name,
        kubelet_dir=kubelet_dir,
        simulate=simulate,
        simulate_conditions=simulate_conditions,
        state_dir=state_dir,
        scan_seconds=scan_seconds,
        health=HealthPolicy(ignored_xids=parse_xids(ignore_xids), quiet_seconds=recovery_seconds),
        listen=None if listen is None else Address.parse(listen),
        config=config,
        config_map=parse_reference(config_map),
        drain_seconds=drain_seconds,
        nvidia_plugin_label=nvidia_plugin_label,
        nvidia_plugin_seconds=nvidia_plugin_seconds,
        hand_over=HandOver(
            strategies=parse_strategies(device_list_strategy),
            pass_device_specs=pass_device_specs,
            dev_root=dev_root,
            cdi_kind=cdi_kind,
        ),
    )
    run_server(lambda api: run_agent(api, settings), kubeconfig, log_level)
