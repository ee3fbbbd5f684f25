"""`gpuslice mps-daemon`."""

from pathlib import Path
from typing import Annotated

import typer

from gpuslice.cli.options import HostRoot, Level, LogLevel


def mps_daemon(
    state_dir: Annotated[Path, typer.Option(help="The agent's state directory.")] = Path(
        "/var/lib/kubelet/gpuslice"
    ),
    multiuser: Annotated[
        bool, typer.Option(help="Serve clients of any user ID at once, if the driver can.")
    ] = True,
    host_root: HostRoot = None,
    shm_dir: Annotated[
        Path | None,
        typer.Option(help="Where the host has this process's /dev/shm, which must be a tmpfs."),
    ] = None,
    log_level: LogLevel = Level.INFO,
) -> None:
    """Run the MPS daemons that this node's agent asks for, so that they outlive it."""
    from gpuslice.runtime.logs import configure_logging
    from gpuslice.runtime.process import run_until_signalled
    from gpuslice_nodeagent.mps.supervisor import supervise

    configure_logging(log_level)
    run_until_signalled(
        supervise(
            state_dir.absolute(),
            multiuser=multiuser,
            host_root=host_root and host_root.absolute(),
            shm_dir=shm_dir and shm_dir.absolute(),
        )
    )
