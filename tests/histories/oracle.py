"""What `explain` says of a new workload, from the objects that the API server would hold."""

import asyncio
import json

from gpuslice.domain import names
from gpuslice.domain.inventory import Inventory
from gpuslice.domain.measured_use import encode_use
from gpuslice.domain.site import encode_site
from gpuslice.kube.devices import device_manifest
from gpuslice.kube.objects import Device, Node
from gpuslice.kube.resources import DISRUPTION_BUDGETS
from gpuslice.reports.explain.dry_run import DryRun
from gpuslice.reports.explain.gangs import try_gang
from gpuslice.reports.explain.newcomer import Newcomer
from gpuslice.reports.explain.pods import ExplainedPod
from gpuslice.reports.snapshot import snapshot_of
from tests.build import decode
from tests.histories.cluster import CPUS
from tests.histories.tenants import timestamp

_ALLOCATABLE = {"cpu": str(CPUS), "pods": "110", names.GPU: "100000"}


class OnlyBudgets:
    def __init__(self, cluster):
        self._guarded = [it for it in cluster.workloads.values() if it.budget is not None]

    async def list_page(self, resource, namespace, query):
        assert resource == DISRUPTION_BUDGETS
        budgets = [
            {
                "metadata": {"name": it.name, "namespace": namespace},
                "spec": {"selector": {"matchLabels": {"app": it.name}}},
                "status": {"disruptionsAllowed": it.disruptions_allowed},
            }
            for it in self._guarded
            if it.namespace == namespace
        ]
        return json.dumps({"metadata": {}, "items": budgets}).encode()


def dry_run_of(cluster, now):
    nodes, devices, pods = [], [], []
    for name, gpus in cluster.gpus.items():
        kept = {names.KEPT_ROOM: cluster.kept[name]} if cluster.kept.get(name) else {}
        metadata = {"name": name, "labels": cluster.labels(name), "annotations": kept}
        nodes.append(decode({"metadata": metadata, "status": {"allocatable": _ALLOCATABLE}}, Node))
        inventory = Inventory(gpus=gpus, served_by_agent=False)
        devices.append(decode(device_manifest(name, name, inventory, timestamp(now)), Device))
        if record := cluster.thrift.records.get(name):
            devices[-1].metadata.annotations[names.MEASURED_USE] = encode_use(record)
    for pod in cluster.pods.values():
        manifest = pod.manifest()
        if pod.spec.reserved and not pod.node:
            shown = {"type": names.RESERVED, "status": "True"}
            manifest["status"] = {
                "conditions": [shown | {"message": encode_site(pod.spec.reserved)}]
            }
        pods.append(decode(manifest, ExplainedPod))
    snapshot = snapshot_of(nodes, devices, pods, patience=cluster.patience, now=now)
    cluster.configure(snapshot.scheduler)
    return DryRun(OnlyBudgets(cluster), snapshot, pods)


def predict(cluster, workload, now):
    """Whether its minimum would start, and the names of the pods that it would evict."""
    dry_run = dry_run_of(cluster, now)
    new = Newcomer(workload.name, decode(workload.manifest(workload.name), ExplainedPod))
    if workload.minimum:
        members = {dry_run.new_uid(): new for _ in range(workload.replicas)}
        placed = list(asyncio.run(try_gang(dry_run, members)).placed.values())
    else:
        placed = list(filter(None, [asyncio.run(dry_run.place(new, list(cluster.gpus)))]))
    return bool(placed), {key.partition("/")[2] for it in placed for key in it.victims}
