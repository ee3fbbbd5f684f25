"""A trace's nodes and pods as Kubernetes objects."""

import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TypeVar

from gpuslice.domain import names
from gpuslice.domain.inventory import SLOTS_PER_GPU
from gpuslice.domain.request import normal_form
from gpuslice.kube.api import Json
from gpuslice.kube.devices import device_manifest
from gpuslice.sim.cluster import Admin, ControlPlane
from gpuslice.sim.installation import Installation
from gpuslice.sim.workload.trace import TraceNode, TracePod
from tests.support.cluster import DEVICES, NODES, install_device_crd

T = TypeVar("T")


def node_manifest(node: TraceNode) -> Json:
    """As a kubelet with our agent reports it. The GPU totals are the reconciler's to add."""
    capacity = {
        "cpu": f"{node.cpu_millis}m",
        "memory": str(node.ram_bytes),
        "pods": "250",
        names.GPU_SHARED: str(SLOTS_PER_GPU * node.gpus),
    }
    ready = [{"type": "Ready", "status": "True"}]
    return {
        "metadata": {"name": node.name, "labels": {"kubernetes.io/hostname": node.name}},
        "status": {"capacity": capacity, "allocatable": capacity, "conditions": ready},
    }


def device_of(node: TraceNode, uid: str) -> Json:
    return device_manifest(node.name, uid, node.inventory, "2000-01-01T00:00:00Z")


def pod_manifest(name: str, pod: TracePod, containers: int = 1) -> Json:
    """As the webhook leaves it. Each of the containers asks for all that `pod` does."""
    gpu = normal_form(pod.demand.containers[0].request) if pod.gpus else {}
    requests = {"cpu": f"{pod.cpu_millis}m", "memory": str(pod.ram_bytes), **gpu}
    spec: Json = {
        "schedulerName": names.SCHEDULER_NAME,
        "containers": [
            {"name": f"c{at}", "image": "none", "resources": {"requests": requests, "limits": gpu}}
            for at in range(containers)
        ],
    }
    if pod.models:
        rule = {"key": names.MODEL_LABEL, "operator": "In", "values": sorted(pod.models)}
        terms = {"nodeSelectorTerms": [{"matchExpressions": [rule]}]}
        spec["affinity"] = {
            "nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": terms}
        }
    return {"metadata": {"name": name, "namespace": "default"}, "spec": spec}


def in_parallel(action: Callable[[T], object], items: Iterable[T]) -> None:
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(action, items))


@contextmanager
def local_cluster() -> Iterator[Installation]:
    """A control plane that knows Devices, with none of gpuslice started yet."""
    with (
        tempfile.TemporaryDirectory() as directory,
        ControlPlane(Path(directory)) as plane,
        Installation(plane, Path(directory)) as stack,
    ):
        install_device_crd(plane.admin)
        yield stack


def add_nodes(admin: Admin, nodes: Iterable[TraceNode]) -> None:
    in_parallel(partial(_add_node, admin), nodes)


def _add_node(admin: Admin, node: TraceNode) -> None:
    stored = admin.create(NODES, node_manifest(node))
    admin.create(DEVICES, device_of(node, stored["metadata"]["uid"]))


def all_reconciled(admin: Admin) -> bool:
    if admin.list(f"{NODES}?limit=1&labelSelector=!{names.MODEL_LABEL}"):
        return False
    return all(names.GPU_CORE in node["status"]["allocatable"] for node in admin.list(NODES))
