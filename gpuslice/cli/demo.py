import contextlib
import os
import shlex
import shutil
import signal
import sys
import sysconfig
import textwrap
import threading
import time
import webbrowser
from typing import TYPE_CHECKING, Annotated

import typer

from gpuslice.domain.errors import UserError
from gpuslice.domain.text import printable

if TYPE_CHECKING:
    from gpuslice.sim.cluster import ControlPlane
    from gpuslice.sim.demo import Example

DECISION_SECONDS = 60
_DESKTOP_VARIABLES = ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER")


def demo(
    keep: Annotated[
        bool, typer.Option("--keep", help="Leave the cluster up for kubectl, until Ctrl-C.")
    ] = False,
    no_browser: Annotated[
        bool, typer.Option("--no-browser", help="Do not open the page, or stay up for it.")
    ] = False,
) -> None:
    """Run a real control plane on loopback, and place pods on simulated GPUs."""
    from gpuslice.sim.cluster import AdminError, ClusterError
    from gpuslice.sim.demo import demo_cluster, demo_page

    browser = None if no_browser else _desktop_browser()
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        signal.signal(number, _interrupt)
    typer.echo("Starting a local cluster with simulated GPUs")
    try:
        with demo_cluster(lambda step: typer.echo(f"  {step}")) as plane:
            _tour(plane)
            if keep or browser:
                with demo_page(plane) as url:
                    _stay_up(plane, url, browser)
    except KeyboardInterrupt:
        typer.echo("\nStopped and cleaned up.")
        raise typer.Exit(130) from None
    except (ClusterError, AdminError) as error:
        sys.exit(f"gpuslice: {error}")
    # make would take --keep for its own --keep-going.
    again = "make demo ARGS=--keep" if "MAKELEVEL" in os.environ else "gpuslice demo --keep"
    hint = "" if keep or browser else f" To explore in a browser or with kubectl, run: {again}"
    typer.echo(f"\nCleaned up.{hint}")


def _desktop_browser() -> webbrowser.BaseBrowser | None:
    """None unless a person is watching, since the demo then waits for Ctrl-C."""
    watched = os.isatty(0) and os.isatty(1) and not os.environ.get("CI")
    # With no desktop, a text browser would take over the terminal.
    desktop = sys.platform == "darwin" or any(map(os.environ.get, _DESKTOP_VARIABLES))
    with contextlib.suppress(webbrowser.Error):
        return webbrowser.get() if watched and desktop else None
    return None


def _interrupt(*_: object) -> None:
    # A second Ctrl-C must not cut the clean-up short.
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)
    raise KeyboardInterrupt


def _tour(plane: "ControlPlane") -> None:
    from gpuslice.cli.explain import explain
    from gpuslice.cli.status import status
    from gpuslice.cli.top import top
    from gpuslice.sim.demo import EXAMPLES, is_measured, seem_to_run

    typer.echo("\nSubmitting pods")
    waiting = {}
    for example in EXAMPLES:
        node, reason = _place(plane, example)
        asks = ", ".join(f"{key.split('/')[1]}: {value}" for key, value in example.limits.items())
        typer.echo(f"  {example.name:<10}{asks:<36}{f'bound to {node}' if node else 'waits'}")
        if not node:
            waiting[example.name] = reason

    seem_to_run(plane)
    deadline = time.monotonic() + DECISION_SECONDS
    while not is_measured(plane.admin) and time.monotonic() < deadline:
        time.sleep(0.1)
    typer.echo("\n$ gpuslice status")
    status(kubeconfig=plane.kubeconfig)
    typer.echo("\n$ gpuslice top")
    top(kubeconfig=plane.kubeconfig)
    for name, reason in waiting.items():
        typer.echo(f"\n$ gpuslice explain {name}")
        explain(name, kubeconfig=plane.kubeconfig)
        typer.echo(f"\nkubectl describe pod {name} shows:")
        typer.echo(textwrap.fill(reason, 80, initial_indent="  ", subsequent_indent="  "))


def _place(plane: "ControlPlane", example: "Example") -> tuple[str, str]:
    from gpuslice.sim.demo import outcome, submit

    submit(plane.admin, example)
    deadline = time.monotonic() + DECISION_SECONDS
    while (decided := outcome(plane.admin, example)) is None:
        if time.monotonic() > deadline:
            raise UserError(f"kube-scheduler did not decide on pod {example.name} in time")
        time.sleep(0.05)
    return decided


def _stay_up(plane: "ControlPlane", url: str, browser: webbrowser.BaseBrowser | None) -> None:
    """Explain each pod that the user adds, since none starts and prints its own card."""
    from gpuslice.cli.explain import explain
    from gpuslice.sim.demo import decided_gpu_pods, end_processes

    shown = decided_gpu_pods(plane.admin)
    programs = os.pathsep.join([str(plane.binaries), sysconfig.get_path("scripts")])
    with contextlib.suppress(KeyboardInterrupt):
        typer.echo(f"\n$ gpuslice ui\nThe page is at {url}")
        if browser:
            # Some browsers do not return until they are closed.
            threading.Thread(target=browser.open, args=[url], daemon=True).start()
        typer.echo("\nThe cluster stays up until Ctrl-C. In another terminal:")
        typer.echo(f"  export KUBECONFIG={shlex.quote(str(plane.kubeconfig))}")
        typer.echo(f'  export PATH={shlex.quote(programs)}:"$PATH"')
        has_kubectl = shutil.which("kubectl", path=programs) or shutil.which("kubectl")
        typer.echo("  kubectl get pods -o wide" + "   # once you have kubectl" * (not has_kubectl))
        typer.echo(
            "No kubelet runs, so new pods stay Pending, and any pod needs --force to be deleted."
        )
        typer.echo("The use of the examples is simulated, and that of new pods is unknown.")
        typer.echo("Apply a GPU pod, and its card is shown here.")
        while True:
            time.sleep(0.5)
            decided = decided_gpu_pods(plane.admin)
            if shown - decided:
                end_processes(plane, {uid for _, _, uid, _ in decided})
            for namespace, name, *_ in sorted(decided - shown):
                typer.echo(f"\n$ gpuslice explain {name} -n {namespace}")
                try:
                    explain(name, namespace=namespace, kubeconfig=plane.kubeconfig)
                except UserError as error:
                    typer.echo(printable(str(error)))
            shown = decided
