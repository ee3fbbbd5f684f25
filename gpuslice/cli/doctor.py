import typer

from gpuslice.cli.options import Context, Format, Kubeconfig, Namespace, Output, ask_cluster


def doctor(
    namespace: Namespace = None,
    output: Output = Format.TEXT,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Check the installation and audit the allocations. Exits with 1 on any fault."""
    from gpuslice.cli.reports.cluster_checks import run_checks
    from gpuslice.cli.reports.findings import Severity, check_lines, count
    from gpuslice.cli.reports.output import show

    checks = ask_cluster(
        lambda api: run_checks(api, namespace or api.namespace), kubeconfig, context
    )
    show(checks, output, check_lines)
    if count(checks, Severity.FAULT):
        raise typer.Exit(1)
