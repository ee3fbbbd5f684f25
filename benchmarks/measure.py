"""What the benchmarks share: targets, percentiles, and a process's memory and CPU time."""

import math
import os
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from gpuslice.domain.errors import UserError
from gpuslice.domain.text import printable
from gpuslice.sim.workload.csv_trace import read_trace
from gpuslice.sim.workload.trace import Trace


class Targets:
    """Prints each figure beside its target, and exits with 1 if any was missed."""

    def __init__(self) -> None:
        self._missed = 0

    def at_least(self, what: str, figure: float, target: float) -> None:
        self._report(what, figure, f"at least {target:g}", figure >= target)

    def at_most(self, what: str, figure: float, target: float) -> None:
        self._report(what, figure, f"at most {target:g}", figure <= target)

    def finish(self) -> None:
        sys.exit(1 if self._missed else 0)

    def _report(self, what: str, figure: float, target: str, met: bool) -> None:
        self._missed += not met
        print(f"{'met   ' if met else 'MISSED'} {what}: {figure:.2f} ({target})", flush=True)


def openb(directory: Path, pod_list: str) -> Trace:
    try:
        nodes = directory / "openb_node_list_gpu_node.csv"
        return read_trace(nodes, directory / f"openb_pod_list_{pod_list}.csv")
    except UserError as error:
        sys.exit(printable(str(error)))


def milliseconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return 1e3 * (time.perf_counter() - start)


def percentile(values: Sequence[float], percent: float) -> float:
    return sorted(values)[math.ceil(len(values) * percent / 100) - 1]


def peak_megabytes(pid: int) -> float:
    """The most that the process has had resident."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("VmHWM")) * 1024 / 1e6


def cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
