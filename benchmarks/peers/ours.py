"""gpuslice with its defaults."""

import json
from collections.abc import Sequence
from pathlib import Path

import yaml

from benchmarks.manifests import add_nodes, all_reconciled, pod_manifest
from benchmarks.peers.contender import START_SECONDS, Contender, add_crd, add_namespace
from gpuslice.domain import names
from gpuslice.kube.api import Json
from gpuslice.kube.crd import device_crd
from gpuslice.sim.cluster import free_port
from gpuslice.sim.installation import Installation
from gpuslice.sim.workload.trace import TraceNode, TracePod

_QUOTA_CRD = Path(__file__).parents[2] / "manifests" / "files" / "elasticquotas.yaml"


class Gpuslice(Contender):
    label = "gpuslice"

    def install(self, nodes: Sequence[TraceNode]) -> None:
        add_crd(self.admin, device_crd())
        add_crd(self.admin, yaml.safe_load(_QUOTA_CRD.read_text()))
        add_nodes(self.admin, nodes)

    def start(self) -> None:
        stack = Installation(self.plane, self.plane.directory)
        self.processes["reconciler"] = reconciler = stack.start(
            "reconciler", f"--listen=127.0.0.1:{free_port()}"
        )
        reconciler.wait_until(lambda: all_reconciled(self.admin), START_SECONDS)
        self.processes["extender"] = stack.start_extender("--dedicated-scheduler")
        self.processes["kube-scheduler"] = stack.start_scheduler()

    def manifest(self, name: str, pod: TracePod, team: str) -> Json:
        manifest = pod_manifest(name, pod)
        manifest["metadata"]["namespace"] = team
        return manifest

    def make_gang(self, name: str, members: Sequence[Json]) -> None:
        marks = {names.GANG_NAME: name, names.GANG_SIZE: str(len(members))}
        for member in members:
            member["metadata"]["annotations"] = marks

    @staticmethod
    def cards(pod: Json) -> list[str]:
        record = pod["metadata"].get("annotations", {}).get(names.KOORDINATOR_ALLOCATION, "{}")
        return [card["id"] for card in json.loads(record).get("gpu", ())]

    def add_team(self, name: str, min_cards: int) -> None:
        add_namespace(self.admin, name)
        quota = {
            "apiVersion": "scheduling.x-k8s.io/v1alpha1",
            "kind": "ElasticQuota",
            "metadata": {"name": name},
            "spec": {"min": {"nvidia.com/gpu": min_cards}},
        }
        self.admin.create(f"/apis/{quota['apiVersion']}/namespaces/{name}/elasticquotas", quota)
