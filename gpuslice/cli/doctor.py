from typing import Annotated

import typer

from gpuslice.cli.options import Context, Format, Kubeconfig, Namespace, Output, ask_cluster


def doctor(
    probe: Annotated[
        bool,
        typer.Option("--probe", help="Also run a small GPU pod on each node, and say what it saw."),
    ] = False,
    node: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Probe only this node. Can repeat.")
    ] = None,
    probe_image: Annotated[
        str | None,
        typer.Option(metavar="IMAGE", help="One with glibc and python3. By default, the agent's."),
    ] = None,
    namespace: Namespace = None,
    output: Output = Format.TEXT,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Check the installation and audit the allocations. Exits with 1 on any fault."""
    from gpuslice.cli.output import show
    from gpuslice.cli.text.doctor import check_lines
    from gpuslice.reports.doctor.diagnosis import diagnose
    from gpuslice.reports.doctor.findings import Severity, count
    from gpuslice.reports.doctor.probe import ProbeOptions

    if (node or probe_image) and not probe:
        raise typer.BadParameter("--node and --probe-image need --probe")
    probes = ProbeOptions(node or (), probe_image) if probe else None
    checks = ask_cluster(lambda api: diagnose(api, namespace, probes), kubeconfig, context)
    show(checks, output, check_lines)
    if count(checks, Severity.FAULT):
        raise typer.Exit(1)
