"""gpuslice on the tests' control plane, with short ways to make nodes and pods and read results."""

import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx
import yaml

from gpuslice.domain import names
from gpuslice.domain.allocation import Allocation, Grant, Slice, encode_allocation
from gpuslice.domain.demand import Role
from gpuslice.domain.inventory import Gpu, Inventory
from gpuslice.domain.quantity import GI, parse_quantity
from gpuslice.kube.devices import device_manifest
from gpuslice.sim.installation import Installation
from gpuslice_extender.scheduler_config import scheduler_config
from tests.accounts import ACCOUNTS, create_lease, credentials
from tests.support.cluster import DEVICES, NAMESPACES, NODES, PODS
from tests.support.wait import eventually

_SHORT = {
    "gpu": names.GPU,
    "core": names.GPU_CORE,
    "memory": names.GPU_MEMORY,
    "ratio": names.GPU_MEMORY_RATIO,
    "shared": names.GPU_SHARED,
    "nvidia": names.NVIDIA_GPU,
    "ram": "memory",
}


def limits(**amounts):
    return {_SHORT.get(name, name): str(amount) for name, amount in amounts.items()}


def container(name="main", sidecar=False, **amounts):
    spec = {"name": name, "image": "busybox", "resources": {"limits": limits(**amounts)}}
    return spec | {"restartPolicy": "Always"} if sidecar else spec


def pod_manifest(name, *containers, spec=None, annotations=None, labels=None, **amounts):
    """A pod for our scheduler. Keywords such as `gpu=30` make its only container."""
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "annotations": annotations or {}, "labels": labels or {}},
        "spec": {
            "schedulerName": names.SCHEDULER_NAME,
            "containers": list(containers) or [container(**amounts)],
            **(spec or {}),
        },
    }


def cards(node, *sizes_gi, model="A100"):
    return tuple(
        Gpu(uuid=f"GPU-{node}-{minor}", minor=minor, model=model, memory_bytes=int(size * GI))
        for minor, size in enumerate(sizes_gi)
    )


def allocated(pod):
    """Card UUID to (core, bytes), from Koordinator's annotation."""
    record = json.loads(
        pod["metadata"].get("annotations", {}).get(names.KOORDINATOR_ALLOCATION, "{}")
    )
    return {
        entry["id"]: tuple(
            int(parse_quantity(entry["resources"].get(name, 0)))
            for name in (names.GPU_CORE, names.GPU_MEMORY)
        )
        for entry in record.get("gpu", ())
    }


class Stack(Installation):
    @property
    def admin(self):
        return self.plane.admin

    def start(self, command, *flags, kubeconfig=None):
        """A server runs under its ServiceAccount. `kubeconfig` then only says where to connect."""
        if command == "reconciler":
            create_lease(self.admin, command)
            flags = ("--config-map=kube-system/gpuslice-reconciler", *flags)
        if command in ACCOUNTS:
            nodes = (flag.partition("=")[2] for flag in flags if flag.startswith("--node-name="))
            kubeconfig = credentials(self.plane, command, next(nodes, None), kubeconfig)
        return super().start(command, *flags, kubeconfig=kubeconfig)

    def start_scheduler(self, config=None, launcher=()):
        url = f"http://127.0.0.1:{self.extender_port}"
        config = config or scheduler_config(url, dedicated=True)
        connection = config.setdefault("clientConnection", {})
        connection["kubeconfig"] = str(credentials(self.plane, "scheduler"))
        return self.plane.start_scheduler(yaml.safe_dump(config), launcher)

    def start_reconciler(self, *flags, kubeconfig=None):
        child = self.start("reconciler", *flags, kubeconfig=kubeconfig)
        child.wait_until(lambda: "leading" in child.output())
        return child

    def start_scheduling(self, *extender_flags, kubeconfig=None):
        """The extender and a real kube-scheduler in front of it."""
        extender = self.start_extender(
            "--dedicated-scheduler", *extender_flags, kubeconfig=kubeconfig
        )
        self.start_scheduler()
        return extender

    def add_gpu_node(self, name, *sizes_gi, gpus=None, labels=None, by_agent=False, totals=None):
        """A node and its Device. Node totals are generous, so that only the extender objects."""
        plenty = limits(gpu=10**5, core=10**5, ratio=10**5, shared=10**5, memory="1000Ti")
        self.add_node(name, plenty if totals is None else totals, labels)
        self.publish(name, gpus or cards(name, *sizes_gi), by_agent=by_agent)

    def publish(self, node, gpus, by_agent=False, driver="580.1", **details):
        uid = self.admin.get(f"{NODES}/{node}")["metadata"]["uid"]
        inventory = Inventory(
            gpus=tuple(gpus), served_by_agent=by_agent, driver_version=driver, **details
        )
        return self.admin.apply(
            DEVICES, device_manifest(node, uid, inventory, "2026-01-01T00:00:00Z")
        )

    def submit(self, name, *containers, **details):
        return self.admin.create(PODS, pod_manifest(name, *containers, **details))

    def submit_all(self, manifests):
        with ThreadPoolExecutor(8) as pool:
            return list(pool.map(lambda manifest: self.admin.create(PODS, manifest), manifests))

    def add_namespace(self, name, labels=None):
        self.admin.create(NAMESPACES, {"metadata": {"name": name, "labels": labels or {}}})

    def submit_to(self, namespace, name, *containers, **details):
        manifest = pod_manifest(name, *containers, **details)
        return self.admin.create(f"{NAMESPACES}/{namespace}/pods", manifest)

    def running(self):
        """How many pods are bound and not terminating, by the part of their names before a dash."""
        return Counter(
            pod["metadata"]["name"].partition("-")[0]
            for pod in self.admin.list("/api/v1/pods")
            if "nodeName" in pod["spec"] and "deletionTimestamp" not in pod["metadata"]
            if pod["status"]["phase"] != "Succeeded"
        )

    def reap(self):
        """As a kubelet ends the terminating pods. Returns their names."""
        going = [it["metadata"] for it in self.admin.list("/api/v1/pods")]
        going = [it for it in going if "deletionTimestamp" in it]
        for each in going:
            self.admin.discard(f"{NAMESPACES}/{each['namespace']}/pods/{each['name']}")
        return [each["name"] for each in going]

    def pod(self, name):
        return self.admin.get(f"{PODS}/{name}")

    def node(self, name):
        return self.admin.get(f"{NODES}/{name}")

    def bound(self, name, timeout=15):
        return eventually(lambda: (pod := self.pod(name))["spec"]["nodeName"] and pod, timeout)

    def run(self, name, *containers, **details):
        self.submit(name, *containers, **details)
        return self.bound(name)

    def why_waiting(self, name):
        """kube-scheduler's message on a pod that it found no node for."""

        def message():
            pod = self.pod(name)
            assert "nodeName" not in pod["spec"], f"{name} is bound to {pod['spec']['nodeName']}"
            conditions = pod["status"]["conditions"]
            return [c["message"] for c in conditions if c.get("reason") == "Unschedulable"]

        return eventually(message)[0]

    def finish(self, name, phase="Succeeded"):
        self.admin.patch(f"{PODS}/{name}/status", {"status": {"phase": phase}})

    def delete(self, name):
        self.admin.delete(f"{PODS}/{name}")

    def events(self, reason, namespace="default"):
        events = self.admin.list(f"{NAMESPACES}/{namespace}/events")
        return [event["message"] for event in events if event["reason"] == reason]

    def post(self, verb, body=None, port=None, **request):
        url = f"http://127.0.0.1:{port or self.extender_port}/{verb}"
        with httpx.Client(verify=False, trust_env=False, timeout=30) as client:
            return client.post(url, json=body, **request)

    def filter(self, pod, *nodes, port=None):
        return self.post("filter", {"Pod": pod, "NodeNames": list(nodes)}, port).json()

    def fits(self, node, **amounts):
        """Ask the extender about a pod that does not exist, which holds nothing."""
        return self.filter(pod_manifest("probe", **amounts), node)["NodeNames"] == [node]

    def bind(self, pod, node, port=None):
        """Call bind as kube-scheduler would, and return its error."""
        metadata = pod["metadata"]
        body = {
            "PodName": metadata["name"],
            "PodNamespace": metadata["namespace"],
            "PodUID": metadata["uid"],
            "Node": node,
        }
        return self.post("bind", body, port).json()["Error"]

    def place(self, name, node, minor, core=0, memory_gi=1, **details):
        """Bind a pod to a card as the extender would, without running one."""
        pod = self.submit(name, core=core, memory=f"{memory_gi}Gi", **details)
        piece = Slice(f"GPU-{node}-{minor}", core, memory_gi * GI)
        grant = Grant("main", Role.APP, (piece,))
        record = Allocation(pod_uid=pod["metadata"]["uid"], node=node, grants=(grant,))
        metadata = {"name": name, "annotations": {names.ALLOCATION: encode_allocation(record)}}
        self.admin.create(
            f"{PODS}/{name}/binding", {"metadata": metadata, "target": {"name": node}}
        )
