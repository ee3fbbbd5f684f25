"""Pods to evict, and ways to see what became of them."""

import json

from gpuslice.domain import names
from gpuslice.domain.reasons import Reason
from gpuslice.kube.evictions import Cause
from gpuslice.kube.jobs import TRACKING_FINALIZER
from gpuslice.kube.objects import Pod
from tests.build import decode
from tests.support.cluster import NAMESPACES, PODS

JOBS = "/apis/batch/v1/namespaces/default/jobs"
BUDGETS = "/apis/policy/v1/namespaces/default/poddisruptionbudgets"
RECLAIM = Cause(
    reason=Reason.RECLAIMED, team="blue", for_pod="red/a-0", for_gang="a", for_team="red"
)
# Bound to a node that has no kubelet, so an evicted one stays, terminating.
SPEC = {"nodeName": "n", "containers": [{"name": "main", "image": "busybox"}]}


def running(admin, name, namespace="default", **metadata):
    path = f"{NAMESPACES}/{namespace}/pods"
    admin.create(path, {"metadata": {"name": name, **metadata}, "spec": SPEC})
    status = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}
    return decode(admin.patch(f"{path}/{name}/status", {"status": status}), Pod)


def add_job(admin, name, restart="Never", **spec):
    pod = SPEC | {"restartPolicy": restart, "tolerations": [{"operator": "Exists"}]}
    manifest = {"metadata": {"name": name}, "spec": spec | {"template": {"spec": pod}}}
    return admin.create(JOBS, manifest)


def made_by(job):
    """The metadata that the Job controller gives a pod."""
    owner = {key: job["metadata"][key] for key in ("name", "uid")}
    owner |= {"apiVersion": "batch/v1", "kind": "Job", "controller": True}
    return {
        "ownerReferences": [owner],
        "labels": job["spec"]["selector"]["matchLabels"],
        "finalizers": ["example.com/theirs", TRACKING_FINALIZER],
    }


def allow(admin, disruptions):
    """A budget over every pod, with the status that its controller would write."""
    admin.create(BUDGETS, {"metadata": {"name": "all"}, "spec": {"selector": {}}})
    status = {"observedGeneration": 1, "disruptionsAllowed": disruptions, "desiredHealthy": 1}
    admin.patch(f"{BUDGETS}/all/status", {"status": status | {"currentHealthy": 9}})


def marks(admin, name):
    metadata = admin.get(f"{PODS}/{name}")["metadata"]
    found = {
        "terminating": "deletionTimestamp" in metadata,
        "stamped": names.EVICTING in metadata.get("annotations", {}),
        "tracked": TRACKING_FINALIZER in metadata.get("finalizers", ()),
    }
    return {mark for mark, has in found.items() if has}


def recorded(admin, namespace="default"):
    """The victims' names."""
    maps = admin.list(f"{NAMESPACES}/{namespace}/configmaps")
    data = [it.get("data", {}) for it in maps if it["metadata"]["name"] == "gpuslice-history"]
    return sorted(json.loads(text)["victim"]["name"] for it in data for text in it.values())
