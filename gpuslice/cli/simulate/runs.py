"""Run each policy under a progress bar, and show the results."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

import typer
from rich.console import Console
from rich.progress import Progress as ProgressBars
from rich.progress import TaskID
from rich.table import Table

from gpuslice.cli.options import Format
from gpuslice.cli.output import show_data
from gpuslice.domain.errors import UserError
from gpuslice.sim.fill.comparison import POLICIES, Summary, simulate_policy
from gpuslice.sim.fill.replay import Progress
from gpuslice.sim.tables import comparison_table, heading, totals_table, waits_tables
from gpuslice.sim.timed.scenario import Scenario
from gpuslice.sim.timed.summary import TimedSummary, simulate_timed
from gpuslice.sim.workload.jobs import Workload
from gpuslice.sim.workload.trace import Trace

T = TypeVar("T")

_ALL = "all"
# Weng et al. define these for pods of one container, whose memory is a part of any card.
_BASELINES = ("best-fit", "fgd")


def policies_named(given: Sequence[str]) -> list[str]:
    names = [name.strip().lower() for each in given for name in each.split(",")]
    for name in names:
        if name not in (*POLICIES, _ALL):
            raise UserError(f"--policy: {name[:40]!r} is not one of {', '.join(POLICIES)}, all")
    return list(dict.fromkeys(names))


@dataclass(frozen=True)
class Runs:
    policies: Sequence[str]
    seeds: range
    output: Format
    plot: Path | None

    def untimed(self, trace: Trace, load: float, turnovers: float) -> None:
        summaries = self._each_policy(
            trace,
            lambda policy, progress: simulate_policy(
                trace, policy, load=load, seeds=self.seeds, turnovers=turnovers, progress=progress
            ),
        )
        self._show(summaries, [comparison_table(summaries)])
        if self.plot:
            from gpuslice.sim.plots import plot_allocation

            plot_allocation(summaries, self.plot)

    def timed(self, workload: Workload, scenario: Scenario) -> None:
        summaries = self._each_policy(
            workload.trace,
            lambda policy, progress: simulate_timed(
                workload, policy, scenario, self.seeds, progress
            ),
        )
        self._show(summaries, [totals_table(summaries), *waits_tables(summaries)])
        if self.plot:
            from gpuslice.sim.plots import plot_timed

            plot_timed(summaries, self.plot)

    def _each_policy(self, trace: Trace, run: Callable[[str, Progress], T]) -> list[T]:
        policies, console = self._policies_for(trace), Console(stderr=True)
        with ProgressBars(console=console, transient=True, disable=not console.is_terminal) as bars:

            def advance(task: TaskID, done: float) -> None:
                bars.update(task, completed=done)

            tasks = {policy: bars.add_task(policy, total=len(self.seeds)) for policy in policies}
            return [run(policy, partial(advance, task)) for policy, task in tasks.items()]

    def _policies_for(self, trace: Trace) -> Sequence[str]:
        requests = (pod.live.containers for pod in trace.pods if pod.live)
        plain = all(len(it) == 1 and not it[0].request.memory_bytes for it in requests)
        if _ALL in self.policies:
            return [name for name in POLICIES if plain or name not in _BASELINES]
        if not plain and (name := next(filter(_BASELINES.__contains__, self.policies), None)):
            raise UserError(
                f"--policy: {name} knows only pods that ask for a percentage in one container, "
                "and this cluster has others"
            )
        return self.policies

    def _show(self, summaries: Sequence[Summary | TimedSummary], tables: Iterable[Table]) -> None:
        if self.output is not Format.TEXT:
            show_data(summaries[0] if len(summaries) == 1 else summaries, self.output)
            return
        typer.echo(heading(summaries[0]))
        for table in tables:
            typer.echo()
            Console().print(table)
