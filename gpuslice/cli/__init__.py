"""The `gpuslice` command. Each subcommand imports its component only when it runs."""

import sys
from importlib.metadata import version
from typing import Annotated

import typer

from gpuslice.cli import (
    agent,
    cleanup,
    cordon,
    demo,
    doctor,
    explain,
    extender,
    history,
    moves,
    mps_daemon,
    node_template,
    reconciler,
    reporter,
    resize,
    scheduler_config,
    simulate,
    status,
    timeslicing,
    top,
    ui,
    usage,
    webhook,
)
from gpuslice.domain.errors import UserError
from gpuslice.domain.text import printable
from gpuslice.runtime.imports import skip_unused_imports

app = typer.Typer(
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(demo.demo)
app.command()(status.status)
app.command()(top.top)
app.command()(usage.usage)
app.command()(ui.ui)
app.command()(explain.explain)
app.command()(history.history)
app.command()(doctor.doctor)
app.command()(resize.resize)
app.command()(cordon.cordon)
app.command()(cordon.uncordon)
app.command()(moves.drain)
app.command()(moves.defrag)
app.command()(timeslicing.timeslicing)
app.command()(node_template.node_template)
app.command()(cleanup.cleanup)
app.command()(simulate.simulate)
app.command()(scheduler_config.scheduler_config)
app.command()(extender.extender)
app.command()(webhook.webhook)
app.command()(reconciler.reconciler)
app.command()(reporter.reporter)
app.command()(agent.agent)
app.command()(mps_daemon.mps_daemon)


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"gpuslice {version('gpuslice')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None:
    """Fractional GPU scheduling for Kubernetes."""
    skip_unused_imports()


def main() -> None:
    try:
        app(prog_name="gpuslice")
    except UserError as error:
        sys.exit(f"gpuslice: {printable(str(error))}")
