"""Tenants' workloads under the real controllers, on nodes that last for one scene."""

import json
from collections import Counter

from gpuslice.domain import names
from tests.cli.test_moves import TOLERANT
from tests.stack import limits, pod_manifest
from tests.support import kinds
from tests.support.cluster import DEVICES, NAMESPACES, NODES
from tests.support.wait import eventually

TEAMS = ("red", "blue")


class Tenants:
    """A workload's name has no dash, and is used once."""

    def __init__(self, stack, gpuslice, directory):
        self.stack, self.admin = stack, stack.admin
        # The terminating pods that do not end.
        self.stuck = set()
        self._gpuslice = gpuslice
        self._file = directory / "workload.json"
        self._paths = []
        kinds.install(self.admin, kinds.ELASTIC, "ElasticQuota")
        self.urgent = kinds.priority_class(self.admin, "tenants-urgent", 100)
        for team in TEAMS:
            stack.add_namespace(team)
        eventually(
            lambda: all(self.admin.list(f"{NAMESPACES}/{it}/serviceaccounts") for it in TEAMS), 60
        )

    def scene(self, more=None, **cards_by_node):
        """A node's rack is the first letter of its name."""
        self.stuck = set()
        while self._paths:
            self.admin.request("DELETE", self._paths.pop(), {"propagationPolicy": "Background"})
        self.until(lambda: not self.pods(""))
        self.admin.delete(NODES), self.admin.delete(DEVICES)
        for node, count in cards_by_node.items():
            totals = limits(**dict.fromkeys(("gpu", "core", "ratio", "shared"), 100 * count))
            totals |= limits(memory=f"{80 * count}Gi") | (more or {})
            self.stack.add_gpu_node(node, *[80] * count, totals=totals, labels={"rack": node[0]})

    def label(self, namespace, label, value):
        self.admin.patch(f"{NAMESPACES}/{namespace}", {"metadata": {"labels": {label: value}}})

    def add(self, key, count=1, job=None, spec=None, labels=None, **details):
        """A ReplicaSet, or a Job with these terms. Returns what `explain` said of it before."""
        namespace, name = key.split("/")
        selected, spec = {"app": name}, TOLERANT | (spec or {})
        version, kind = "apps/v1", "ReplicaSet"
        terms = {"replicas": count, "selector": {"matchLabels": selected}}
        if job is not None:
            version, kind, terms = "batch/v1", "Job", {"parallelism": count, **job}
            spec["restartPolicy"] = "Never"
        pod = pod_manifest(
            "", spec=spec, labels=selected | (labels or {}), **{"gpu": 100} | details
        )
        terms["template"] = {part: pod[part] for part in ("metadata", "spec")}
        manifest = {"apiVersion": version, "kind": kind, "metadata": {"name": name}, "spec": terms}
        self._file.write_text(json.dumps(manifest))
        foretold = self._gpuslice("explain", "-f", self._file, "-n", namespace).said
        self.admin.create(path := kinds.path_of(version, kind, namespace), manifest)
        self._paths.append(f"{path}/{name}")
        return foretold

    def until(self, check):
        def tended():
            for metadata in (it["metadata"] for it in self.pods("")):
                if (
                    metadata.get("deletionGracePeriodSeconds")
                    and metadata["name"] not in self.stuck
                ):
                    self.admin.delete(
                        f"{NAMESPACES}/{metadata['namespace']}/pods/{metadata['name']}"
                    )
            return check()

        return eventually(tended, 60, interval=0.1)

    def run(self, **expected):
        def check():
            running = self.stack.running()
            assert {name: running[name] for name in expected} == expected
            return True

        self.until(check)

    def pods(self, workload):
        pods = self.admin.list("/api/v1/pods")
        return [it for it in pods if it["metadata"]["name"].startswith(workload)]

    def waiting(self, workload):
        """The metadata of a pod that kube-scheduler has found no node for."""

        def tried():
            pods = (it for it in self.pods(workload) if "nodeName" not in it["spec"])
            return [it["metadata"] for it in pods if it["status"].get("conditions")]

        return self.until(tried)[0]

    def explain(self, workload):
        return self._gpuslice("explain", "{namespace}/{name}".format(**self.waiting(workload))).said

    def evicted(self, workload):
        """How many of its pods went by each rule."""
        records = json.loads(self._gpuslice("history", "-A", "-o", "json").out)
        return Counter(it["reason"] for it in records if it["name"].startswith(f"{workload}-"))

    def failures(self, key):
        namespace, name = key.split("/")
        status = self.admin.get(f"{kinds.path_of('batch/v1', 'Job', namespace)}/{name}")["status"]
        return status.get("failed", 0) + len(status["uncountedTerminatedPods"].get("failed", ()))

    def kept_on(self, node):
        return self.stack.node(node)["metadata"].get("annotations", {}).get(names.KEPT_ROOM)
