"""Workloads of several operators, and the pods that each makes of them."""

from msgspec.structs import replace

from gpuslice.domain import names
from gpuslice.domain.gang import BOUND_UNDER
from gpuslice.domain.gang_unit import OwnerKind
from gpuslice.kube.feed import feed_bound_pod, feed_owner, unbound_pod
from gpuslice.kube.full_pod import FullPod
from gpuslice.kube.gang_owners import OwnerObject
from gpuslice.kube.gangs import PodGroupObject, pod_group_of
from tests.build import decode
from tests.scheduling.play import Play
from tests.stack import pod_manifest

ALL = {names.GANG_SIZE: "all"}
LWS, JOBSET = "leaderworkerset.sigs.k8s.io/", "jobset.sigs.k8s.io/"


def size(number):
    return {names.GANG_SIZE: str(number)}


def template(annotations):
    return {"metadata": {"annotations": annotations}}


def job_spec(pods, annotations=ALL, **more):
    return {"parallelism": pods, "completions": pods, "template": template(annotations)} | more


def replicated_job(name, replicas, pods, annotations=ALL, **more):
    job = {"spec": job_spec(pods, annotations)}
    return {"name": name, "replicas": replicas, "template": job} | more


def member(name, controller, annotations, labels=None, **details):
    """`controller` is its API version, kind and name."""
    pod = pod_manifest(
        name, annotations=annotations, labels=labels or {}, **details or {"gpu": 100}
    )
    owner = dict(zip(("apiVersion", "kind", "name"), controller, strict=True))
    owner |= {"uid": owner["name"], "controller": True}
    pod["metadata"] |= {"uid": name, "namespace": "default", "ownerReferences": [owner]}
    return pod


def of_job(name, job, annotations=ALL, labels=None, **details):
    return member(name, ("batch/v1", "Job", job), annotations, labels, **details)


def of_deployment(name, deployment, revision, annotations=ALL, **details):
    controller = "apps/v1", "ReplicaSet", f"{deployment}-{revision}"
    return member(name, controller, annotations, {"pod-template-hash": revision}, **details)


def of_jobset(jobset, role, replicas, pods, annotations=ALL, labels=None, **details):
    for job in range(replicas):
        written = {"jobset-name": jobset, "replicatedjob-name": role, "job-index": str(job)}
        own = {JOBSET + key: value for key, value in written.items()} | (labels or {})
        for pod in range(pods):
            name = f"{jobset}-{role}-{job}"
            index = {"batch.kubernetes.io/job-completion-index": str(pod)}
            yield of_job(f"{name}-{pod}", name, annotations | index, own, **details)


def of_group(lws, group, index, pods, annotations=ALL, labels=None):
    written = {"name": lws, "group-index": str(group), "worker-index": str(index)}
    own = {LWS + key: value for key, value in written.items()} | (labels or {})
    name = f"{lws}-{group}-{index}" if index else f"{lws}-{group}"
    controller = "apps/v1", "StatefulSet", f"{lws}-{group}" if index else lws
    return member(name, controller, annotations | {f"{LWS}size": str(pods)}, own)


def of_ray(name, group, annotations=ALL, **details):
    controller = "ray.io/v1", "RayCluster", name.partition("-")[0]
    return member(name, controller, annotations, {"ray.io/group": group}, **details)


class Stage(Play):
    """It keeps the objects, so that a new leader reads what the API server would show."""

    def __init__(self, cards, *, records=True):
        super().__init__(a=[80] * cards)
        self._manifests, self._sources, self._generations = {}, {}, {}
        self._records = records

    def add(self, *pods):
        for pod in pods:
            self._manifests[pod["metadata"]["uid"]] = pod
            self.create(replace(unbound_pod(decode(pod, FullPod)), created=int(self.now)))

    def put(self, kind, name, spec, status=None, **metadata):
        """`kind` is an owner's, or the API group of a PodGroup."""
        edited = self._sources.get((kind, name), {}).get("spec") != spec
        generation = self._generations[kind, name] = self._generations.get((kind, name), 0) + edited
        metadata = {
            "name": name,
            "namespace": "default",
            "uid": name,
            "generation": generation,
        } | metadata
        self._sources[kind, name] = {"metadata": metadata, "spec": spec, "status": status or {}}
        self._show(kind, name)

    def delete(self, kind, name):
        del self._sources[kind, name]
        self.scheduler.owner_changed((kind, f"default/{name}"), None)

    def succeed(self, *uids):
        for uid in uids:
            self.scheduler.member_succeeded(uid, self.specs[uid].membership)
            self.end(uid)

    def fail_over(self):
        for uid in self.scheduler.view.outdated_gang_terms():  # As the extender has by then.
            self._manifests[uid]["metadata"]["annotations"][BOUND_UNDER] = ""
        super().fail_over()
        for key in self._sources:
            self._show(*key)

    def see_bound(self, uid, footprint):
        if uid not in self._manifests or uid in self._ends_by:
            super().see_bound(uid, footprint)
            return
        pod = self._manifests[uid]
        if uid not in self.nodes and self._records and self.specs[uid].membership:
            terms = {BOUND_UNDER: self.scheduler.view.gang_terms(uid)}
            pod["metadata"]["annotations"] = pod["metadata"]["annotations"] | terms
        self.nodes[uid] = footprint.node
        feed_bound_pod(self.scheduler, decode(pod, FullPod), footprint, self.now)

    def _show(self, kind, name):
        manifest = self._sources[kind, name]
        if isinstance(kind, OwnerKind):
            feed_owner(self.scheduler, kind, decode(manifest, OwnerObject))
        else:
            group = pod_group_of(decode(manifest, PodGroupObject))
            self.scheduler.pod_group_changed(kind, f"default/{name}", group)
