"""`gpuslice agent`."""

from pathlib import Path
from typing import Annotated

import typer

from gpuslice.cli.options import (
    HostRoot,
    Kubeconfig,
    Level,
    LogLevel,
    MetricsAuth,
    ProbeAddress,
    run_server,
)
from gpuslice.domain.pod_labels import DEFAULT_KEYS
from gpuslice.domain.tokens import Tariff


def agent(
    node_name: Annotated[
        str, typer.Option(envvar="NODE_NAME", help="The Node that this machine is.")
    ],
    kubelet_dir: Annotated[Path, typer.Option(help="The kubelet's --root-dir.")] = Path(
        "/var/lib/kubelet"
    ),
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
    ] = "13,31,43,45,63,68,92,109,121,137",
    recovery_seconds: Annotated[
        float, typer.Option(help="How long a card must be quiet after a passing fault.")
    ] = 300,
    device_list_strategy: Annotated[
        str,
        typer.Option(
            metavar="LIST",
            help="How cards are handed over: auto, or one or more of envvar, volume-mounts, "
            "cdi-annotations and cdi-cri, with commas.",
        ),
    ] = "auto",
    host_root: HostRoot = None,
    platform: Annotated[
        str,
        typer.Option(
            metavar="NAME",
            help="Where the agent cannot find out: gpu-operator, nvidia-runtime, k3s, talos, "
            "bottlerocket, gke or openshift.",
        ),
    ] = "auto",
    unified_memory: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="The size of a card for which NVML gives none."),
    ] = None,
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
    default_config: Annotated[
        str | None,
        typer.Option(metavar="KEY", help="Its key for a node whose label names none."),
    ] = None,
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
    isolation: Annotated[
        str,
        typer.Option(
            metavar="PROVIDER",
            help="What enforces limits: auto, none, mps, hami-core or vgpu-manager.",
        ),
    ] = "auto",
    isolation_library: Annotated[
        Path | None, typer.Option(help="Its library, if not where that project installs it.")
    ] = None,
    allow_isolation_opt_out: Annotated[
        bool, typer.Option("--allow-isolation-opt-out", help="Let containers switch it off.")
    ] = False,
    meter_seconds: Annotated[float, typer.Option(help="How often use is measured.")] = 2,
    report_seconds: Annotated[
        float, typer.Option(help="How often the extender is told what pods use.")
    ] = 120,
    grace_seconds: Annotated[
        float, typer.Option(help="How long overuse or unmanaged use must last to count.")
    ] = 30,
    evict_over_grant: Annotated[
        bool,
        typer.Option(
            "--evict-over-grant",
            help="Have any pod that stays over its memory evicted, even if it harms nobody.",
        ),
    ] = False,
    memory_overcommit: Annotated[
        float, typer.Option(metavar="FACTOR", help="Sell this multiple of each card's memory.")
    ] = 1,
    core_overcommit: Annotated[
        float, typer.Option(metavar="FACTOR", help="Sell this multiple of each card's compute.")
    ] = 1,
    tokens: Annotated[
        int, typer.Option(help="Offer this many tokens for CPU and GPU budgets.")
    ] = 0,
    token_resource: Annotated[
        str, typer.Option(metavar="NAME", help="What pods call tokens.")
    ] = Tariff.resource,
    token_weight: Annotated[
        int, typer.Option(help="The tokens that 1% of a GPU costs.")
    ] = Tariff.weight,
    tokens_observe_only: Annotated[
        bool, typer.Option("--tokens-observe-only", help="Publish token limits, and apply none.")
    ] = False,
    proc_root: Annotated[Path, typer.Option(help="The host's /proc.")] = Path("/proc"),
    cgroup_root: Annotated[Path, typer.Option(help="The host's cgroups.")] = Path("/sys/fs/cgroup"),
    listen: ProbeAddress = None,
    metrics_auth: MetricsAuth = None,
    pod_labels: Annotated[
        str, typer.Option(metavar="LIST", help="The keys of the pod labels to export in metrics.")
    ] = ",".join(DEFAULT_KEYS),
    kubeconfig: Kubeconfig = None,
    log_level: LogLevel = Level.INFO,
) -> None:
    """Publish this node's GPUs, and hand each container its slice."""
    from gpuslice.kube.resources import parse_reference
    from gpuslice.runtime.address import Address
    from gpuslice_nodeagent.agent import run_agent
    from gpuslice_nodeagent.hardware.unified_memory import parse_size
    from gpuslice_nodeagent.settings.agent import AgentSettings
    from gpuslice_nodeagent.settings.handover import HandOver, parse_platform, parse_strategies
    from gpuslice_nodeagent.settings.health import HealthPolicy, parse_xids
    from gpuslice_nodeagent.settings.isolation import IsolationSettings, Overcommit
    from gpuslice_nodeagent.settings.metering import MeterSettings
    from gpuslice_nodeagent.settings.metrics import MetricsSettings, parse_pod_labels
    from gpuslice_nodeagent.settings.tokens import TokenSettings

    settings = AgentSettings(
        node_name=node_name,
        kubelet_dir=kubelet_dir,
        simulate=simulate,
        simulate_conditions=simulate_conditions,
        state_dir=state_dir,
        host_root=host_root,
        platform=parse_platform(platform),
        unified_memory_bytes=0 if unified_memory is None else parse_size(unified_memory),
        scan_seconds=scan_seconds,
        health=HealthPolicy(ignored_xids=parse_xids(ignore_xids), quiet_seconds=recovery_seconds),
        isolation=IsolationSettings(
            provider=isolation.lower(),
            library=isolation_library,
            allow_opt_out=allow_isolation_opt_out,
        ),
        overcommit=Overcommit(core=core_overcommit, memory=memory_overcommit),
        metering=MeterSettings(
            interval_seconds=meter_seconds,
            report_seconds=report_seconds,
            grace_seconds=grace_seconds,
            evict=evict_over_grant,
            proc_root=proc_root,
            cgroup_root=cgroup_root,
        ),
        tokens=TokenSettings(
            count=tokens,
            tariff=Tariff(token_resource, token_weight),
            observe_only=tokens_observe_only,
        ),
        listen=None if listen is None else Address.parse(listen),
        metrics=MetricsSettings(auth=metrics_auth, pod_labels=parse_pod_labels(pod_labels)),
        config=config,
        config_map=parse_reference(config_map),
        default_config=default_config,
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
