"""Where the nodes and pods come from: files, the live cluster, or the built-in workload."""

import time
from dataclasses import dataclass, replace
from pathlib import Path

import typer

from gpuslice.cli.options import ask_cluster
from gpuslice.domain.errors import UserError
from gpuslice.domain.text import printable
from gpuslice.sim.workload.csv_pods import read_timed_pods
from gpuslice.sim.workload.csv_trace import pods_for, read_nodes, read_pods
from gpuslice.sim.workload.jobs import Workload
from gpuslice.sim.workload.synthetic import synthetic_trace
from gpuslice.sim.workload.synthetic_jobs import synthetic_workload
from gpuslice.sim.workload.trace import Trace


@dataclass(frozen=True)
class Sources:
    nodes: Path | None
    pods: Path | None
    quotas: Path | None
    from_cluster: bool
    kubeconfig: Path | None
    context: str | None

    def trace(self) -> Trace:
        if (cluster := self._cluster()) is None:
            return synthetic_trace()
        if self.pods is None:
            return cluster.trace
        return Trace(cluster.nodes, pods_for(cluster.nodes, read_pods(self.pods), self.pods))

    def workload(self) -> Workload:
        workload = self._cluster() or synthetic_workload()
        if self.pods:
            workload = replace(workload, pods=read_timed_pods(self.pods, workload.nodes))
        if self.quotas:
            from gpuslice.sim.workload.quota_file import read_quotas

            teams = {pod.team for pod in workload.pods}
            workload = replace(workload, quotas=read_quotas(self.quotas, teams, _tell))
        return workload

    def _cluster(self) -> Workload | None:
        if self.from_cluster:
            from gpuslice.sim.live import read_cluster

            live = ask_cluster(
                lambda api: read_cluster(api, time.time()), self.kubeconfig, self.context
            )
            if not (live.pods or self.pods):
                raise UserError("no pod in the cluster asks for a slice; give some with --pods")
            return live
        if self.nodes and self.pods:
            return Workload(read_nodes(self.nodes), ())
        if self.nodes or self.pods:
            raise UserError("give both --nodes and --pods, or neither for the built-in workload")
        return None


def _tell(note: str) -> None:
    typer.echo(f"gpuslice: {printable(note)}", err=True)
