"""Flags that are out of range, or do not go together."""

from importlib.util import find_spec
from pathlib import Path

import typer

from gpuslice.domain.errors import UserError
from gpuslice.runtime.extras import install_command

MAX_SECONDS = 10**7
_MAX_LOAD = 5
_MAX_TURNOVERS = 100
_SCALES = 0.001, 1_000_000
_PLOT_SUFFIXES = (".png", ".svg", ".pdf")

_NEEDS = {
    "timed": (
        *("scale", "hold", "quotas", "movable", "move_after", "moves_per_hour"),
        *("reserve_after", "min_runtime", "move_cost", "start_over"),
        *("rebalance_after", "spare_work_for", "fair_share_half_life"),
    ),
    "hold": ("passes",),
    "from_cluster": ("kubeconfig", "context"),
}
_CLASHES = (
    ("load", "timed", "use --hold for a level of demand, or --scale for faster arrivals"),
    ("departures", "timed", "timed pods leave when their run time is over"),
    ("turnovers", "timed", "timed pods leave when their run time is over"),
    ("scale", "hold", "at a held level, pods arrive as others end"),
    ("move_cost", "start_over", "a pod loses either some seconds of its work or all of it"),
    ("nodes", "from_cluster", "the nodes come from one or the other"),
)


def check_flags(command: typer.Context) -> None:
    values = command.params
    sources = {name: command.get_parameter_source(name) for name in values}
    given = {name for name, source in sources.items() if source and source.name != "DEFAULT"}
    for needed, names in _NEEDS.items():
        if needed not in given and (name := next(filter(given.__contains__, names), None)):
            raise UserError(f"{_flag(name)} needs {_flag(needed)}")
    for one, other, why in _CLASHES:
        if {one, other} <= given:
            raise UserError(f"{_flag(one)} does not go with {_flag(other)}: {why}")
    for name in given & {"load", "hold"}:
        if not 0 < values[name] <= _MAX_LOAD:
            raise UserError(
                f"--{name} must be above 0 and at most {_MAX_LOAD}, where 1.0 means 100%"
            )
    if not 0 < values["turnovers"] <= _MAX_TURNOVERS:
        raise UserError(f"--turnovers must be above 0 and at most {_MAX_TURNOVERS}")
    if not _SCALES[0] <= values["scale"] <= _SCALES[1]:
        raise UserError(f"--scale must be from {_SCALES[0]} to {_SCALES[1]}")


def check_plot(path: Path) -> None:
    if find_spec("matplotlib") is None:
        raise UserError(
            f"--plot needs matplotlib; install it with: {install_command('matplotlib')}"
        )
    if path.suffix.lower() not in _PLOT_SUFFIXES:
        raise UserError(f"--plot: {path} should end in one of {', '.join(_PLOT_SUFFIXES)}")
    if not path.parent.is_dir():
        raise UserError(f"--plot: there is no directory {path.parent}")


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
