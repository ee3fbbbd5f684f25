from typing import TYPE_CHECKING, Annotated

import typer

from gpuslice.cli.options import Context, Format, Kubeconfig, Namespace, Output, ask_cluster

if TYPE_CHECKING:
    from gpuslice.kube.api import Api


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
    from gpuslice.cli.reports.cluster_checks import run_checks
    from gpuslice.cli.reports.findings import Check, Severity, check_lines, count
    from gpuslice.cli.reports.output import show
    from gpuslice.cli.reports.probe import probe as run_probes

    if (node or probe_image) and not probe:
        raise typer.BadParameter("--node and --probe-image need --probe")

    async def examine(api: "Api") -> list[Check]:
        checks = await run_checks(api, namespace or api.namespace)
        # Without the CRD, that is the only check.
        if probe and len(checks) > 1:
            checks += await run_probes(api, node or [], namespace, probe_image)
        return checks

    checks = ask_cluster(examine, kubeconfig, context)
    show(checks, output, check_lines)
    if count(checks, Severity.FAULT):
        raise typer.Exit(1)
