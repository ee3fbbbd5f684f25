"""Random clusters, served from memory. Whatever a namespace's owner wrote has its secret in it."""

import json
import random
from datetime import UTC, datetime

from msgspec.structs import replace

from gpuslice.domain import names
from gpuslice.domain.allocation import Allocation, Grant, Slice, encode_allocation
from gpuslice.domain.demand import Role
from gpuslice.domain.inventory import Excess, Inventory
from gpuslice.domain.quantity import GI
from gpuslice.kube.api import Api, ApiError
from gpuslice.kube.devices import device_manifest
from tests.stack import cards, container, limits, pod_manifest
from tests.support import kinds

NAMESPACES = ("red", "blue", "green")
JOINED = "gang.scheduling.koordinator.sh/groups"


def secret(namespace):
    return f"of{namespace}only"


def stamp(seconds):
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


class Cluster(Api):
    """It answers lists, and has nothing that could be fetched by name."""

    def __init__(self):
        self.namespace = "default"
        self.lists = {kind: [] for kind in ("nodes", "devices", "pods", "namespaces", "events")}
        self.lists |= {"poddisruptionbudgets": [], "limitranges": [], "resourcequotas": []}
        self.quotas = []

    async def request(self, method, path, body=None, *, query=None, **_):
        items = self.lists.get(path.rpartition("/")[2])
        if path == f"/apis/{kinds.ELASTIC}/elasticquotas":
            items = self.quotas
        if items is None:
            raise ApiError(404, "not found")
        if "/namespaces/" in path or "phase=" in (query or {}).get("fieldSelector", ""):
            items = []
        return json.dumps({"metadata": {"resourceVersion": "1"}, "items": items}).encode()

    def add_node(self, name, gpus, **spec):
        totals = limits(gpu=10**5, core=10**5, ratio=10**5, shared=10**5, memory="1000Ti")
        totals |= {"cpu": "64", "memory": "512Gi", "pods": "250"}
        status = {"allocatable": totals, "conditions": [{"type": "Ready", "status": "True"}]}
        self.lists["nodes"].append({"metadata": {"name": name}, "spec": spec, "status": status})
        inventory = Inventory(gpus=tuple(gpus), served_by_agent=False)
        self.lists["devices"].append(device_manifest(name, name, inventory, stamp(0)))

    def add_quota(self, namespace, least, most):
        metadata = {"name": "gpus", "namespace": namespace, "uid": f"quota-{namespace}"}
        spec = {"min": {names.GPU: least}, "max": {names.GPU: most}}
        self.quotas.append({"metadata": metadata, "spec": spec})

    def add_pod(self, namespace, *, priority=0, created=1000, owner="", annotations=None, **size):
        word, number = secret(namespace), len(self.lists["pods"])
        main = container(word, **size) | {"image": word}
        pod = pod_manifest(f"{word}-{number}", main, labels={word: word}, annotations=annotations)
        uid = f"00000000-0000-0000-0000-{random.Random(number).getrandbits(48):012x}"
        pod["metadata"] |= {"namespace": namespace, "uid": uid, "creationTimestamp": stamp(created)}
        if owner:
            reference = {"kind": "ReplicaSet", "name": word + owner, "uid": word + owner}
            pod["metadata"]["ownerReferences"] = [reference | {"controller": True}]
        pod["spec"]["priority"] = priority
        tried = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}
        pod["status"] = {"phase": "Pending", "conditions": [tried | {"message": "0/3 nodes"}]}
        self.lists["pods"].append(pod)
        return pod

    def run_pod(self, namespace, node, minor, percent, bound=1000, **details):
        """On a card of 80Gi."""
        pod = self.add_pod(namespace, gpu=percent, **details)
        piece = Slice(f"GPU-{node}-{minor}", percent, 80 * GI * percent // 100)
        grant = Grant(secret(namespace), Role.APP, (piece,))
        record = Allocation(pod_uid=pod["metadata"]["uid"], node=node, grants=(grant,))
        pod["metadata"]["annotations"][names.ALLOCATION] = encode_allocation(record)
        pod["spec"]["nodeName"] = node
        done = {"type": "PodScheduled", "status": "True", "lastTransitionTime": stamp(bound)}
        pod["status"] = {"phase": "Running", "conditions": [done]}
        return pod


def random_cluster(seed):
    chance, cluster = random.Random(seed), Cluster()
    for namespace in NAMESPACES:
        labels = {names.QUOTA_EXEMPT: "true"} if chance.random() < 0.15 else {}
        cluster.lists["namespaces"].append({"metadata": {"name": namespace, "labels": labels}})
        if seed % 2 and chance.random() < 0.8:
            cluster.add_quota(namespace, chance.choice((0, 100, 200)), chance.choice((200, 600)))
    for node in ("n1", "n2", "n3"):
        gpus = [_filled(cluster, chance, node, gpu) for gpu in cards(node, 80, 80)]
        cluster.add_node(node, gpus)
    for namespace in NAMESPACES:
        for _ in range(chance.randint(1, 3)):
            _add_waiting(cluster, chance, namespace)
    return cluster


def _filled(cluster, chance, node, gpu):
    for percent in chance.choice(((100,), (50, 50), (25, 50), (25, 25, 25), (50,))):
        namespace = chance.choice(NAMESPACES)
        marks = chance.choice(({}, {}, {names.MOVABLE: "true"}, {names.PROTECTED: "true"}))
        details = {"priority": chance.choice((0, 10)), "owner": "web", "annotations": dict(marks)}
        pod = cluster.run_pod(namespace, node, gpu.minor, percent, **details)
        metadata, luck = pod["metadata"], chance.random()
        if luck < 0.04:
            metadata["annotations"][names.ALLOCATION] = json.dumps({"version": secret(namespace)})
        elif luck < 0.14:
            metadata["deletionTimestamp"] = stamp(chance.choice((0, 4 * 10**9)))
        elif luck < 0.3:
            excess = Excess(
                pod_uid=metadata["uid"],
                namespace=namespace,
                pod=metadata["name"],
                container=secret(namespace),
                granted_bytes=GI,
                excess_bytes=20 * GI,
            )
            gpu = replace(gpu, over_grant=(excess,), unmanaged_bytes=20 * GI)
    return gpu


def _add_waiting(cluster, chance, namespace):
    details = {"priority": chance.choice((0, 0, 5, 20)), "gpu": chance.choice((20, 50, 100, 200))}
    luck = chance.random()
    if luck < 0.65:
        cluster.add_pod(namespace, **details)
    elif luck < 0.9:
        gang = kinds.gang(f"{secret(namespace)}-{chance.getrandbits(16)}", 2)
        cluster.add_pod(namespace, annotations=gang, **details)
        cluster.add_pod(namespace, annotations=gang, **details)
    else:
        both, name = (namespace, chance.choice(NAMESPACES)), f"joint-{chance.getrandbits(16)}"
        joined = {JOINED: json.dumps([f"{it}/{name}" for it in both])}
        for each in both:
            pod = cluster.add_pod(each, annotations=kinds.gang(name, 1) | joined, **details)
        pod["spec"]["schedulingGates"] = [{"name": "later"}] if luck < 0.95 else None
