"""The `gpuslice` command. Each subcommand imports its component only when it runs."""

import sys

import typer

from gpuslice.cli import (
    agent,
    demo,
    extender,
    reconciler,
    scheduler_config,
    simulate,
    status,
    webhook,
)
from gpuslice.domain.errors import UserError
from gpuslice.runtime.terminal import printable

app = typer.Typer(
    help="Fractional GPU scheduling for Kubernetes.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(demo.demo)
app.command()(status.status)
app.command()(simulate.simulate)
app.command()(scheduler_config.scheduler_config)
app.command()(extender.extender)
app.command()(webhook.webhook)
app.command()(reconciler.reconciler)
app.command()(agent.agent)


def main() -> None:
    try:
        app(prog_name="gpuslice")
    except UserError as error:
        sys.exit(f"gpuslice: {printable(str(error))}")
