"""Read from a workload how many pods it runs, and which of them it makes together."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import msgspec

from gpuslice.domain import names
from gpuslice.domain.gang_terms import Owner, Template
from gpuslice.domain.gang_topology import wishes_on
from gpuslice.domain.gang_unit import (
    FIRST,
    LEADER,
    LWS_EXCLUSIVE,
    RAY_HEAD,
    WORKER,
    OwnerKey,
    OwnerKind,
    follows_a_leader,
)
from gpuslice.domain.request import RequestError
from gpuslice.kube.api import Json
from gpuslice.kube.objects import Fields, KubeObject, Metadata
from gpuslice.kube.owner_status import is_live
from gpuslice.kube.resources import DEPLOYMENTS, JOBS, REPLICA_SETS, STATEFUL_SETS, Resource
from gpuslice.kube.salvage import UNREADABLE, cause_of, decode_object

Templates = dict[str, Template]


class OwnerObject(KubeObject):
    # Decoded later, by its kind.
    spec: msgspec.Raw = msgspec.Raw(b"{}")
    status: msgspec.Raw = msgspec.Raw(b"{}")


class _Annotations(Fields):
    annotations: dict[str, str] | None = None


class _Annotated(Fields):
    metadata: _Annotations | None = None

    @property
    def annotations(self) -> dict[str, str]:
        return (self.metadata and self.metadata.annotations) or {}

    def running(self, pods: int, stage: str = "", copies: int = 1) -> Template:
        return Template(
            pods=max(pods, 0),
            copies=max(copies, 0),
            stage=stage,
            size=self.annotations.get(names.GANG_SIZE, "").strip(),
            gang=self.annotations.get(names.GANG_NAME, "").strip(),
        )


class _Replicated(Fields):
    replicas: int = 1
    template: _Annotated = msgspec.field(default_factory=_Annotated)


class _StatefulSet(_Replicated):
    pod_management_policy: str = "OrderedReady"


class _Job(Fields):
    parallelism: int = 1
    completions: int | None = None
    template: _Annotated = msgspec.field(default_factory=_Annotated)

    @property
    def at_once(self) -> int:
        return (
            self.parallelism
            if self.completions is None
            else min(self.parallelism, self.completions)
        )


class _JobStatus(Fields):
    succeeded: int = 0
    # Such as 1,3-5.
    failed_indexes: str | None = None

    @property
    def finished(self) -> int:
        spans = (it.split("-") for it in (self.failed_indexes or "").split(",") if it)
        return self.succeeded + sum(int(it[-1]) - int(it[0]) + 1 for it in spans)


class _JobTemplate(_Annotated):
    spec: _Job = msgspec.field(default_factory=_Job)


class _Dependency(Fields):
    name: str = ""
    status: str = ""


class _ReplicatedJob(Fields):
    name: str = ""
    replicas: int = 1
    template: _JobTemplate = msgspec.field(default_factory=_JobTemplate)
    depends_on: list[_Dependency] | None = None


class _StartupPolicy(Fields):
    startup_policy_order: str = ""


class _JobSet(Fields):
    replicated_jobs: list[_ReplicatedJob] = []
    startup_policy: _StartupPolicy = msgspec.field(default_factory=_StartupPolicy)


class _Group(Fields):
    size: int = 1
    leader_template: _Annotated | None = None
    worker_template: _Annotated = msgspec.field(default_factory=_Annotated)


class _LeaderWorkerSet(Fields):
    replicas: int = 1
    leader_worker_template: _Group = msgspec.field(default_factory=_Group)
    startup_policy: str = ""


class _WorkerGroup(_Replicated):
    group_name: str = ""
    replicas: int = 0
    min_replicas: int = 0
    max_replicas: int = 2**31 - 1
    num_of_hosts: int = 1
    suspend: bool = False


class _RayCluster(Fields):
    head_group_spec: _Replicated = msgspec.field(default_factory=_Replicated)
    worker_group_specs: list[_WorkerGroup] | None = None
    enable_in_tree_autoscaling: bool = False


class _MpiJob(Fields):
    mpi_replica_specs: dict[str, _Replicated] = {}
    launcher_creation_policy: str = ""


class _TaskNames(Fields):
    name: list[str] = []
    iteration: str = ""


class _Task(_Replicated):
    name: str = ""
    replicas: int = 0
    depends_on: _TaskNames | None = None


class _VolcanoJob(Fields):
    tasks: list[_Task] = []


def _replicated(spec: _Replicated, metadata: Metadata) -> Templates:
    return {"": spec.template.running(spec.replicas)}


def _stateful_set(spec: _StatefulSet, metadata: Metadata) -> Templates:
    if spec.pod_management_policy != "Parallel" and spec.replicas > 1:
        raise RequestError("it makes one pod at a time; set podManagementPolicy: Parallel")
    return _replicated(spec, metadata)


def _job(spec: _Job, metadata: Metadata) -> Templates:
    return {"": spec.template.running(spec.at_once)}


def _jobset(spec: _JobSet, metadata: Metadata) -> Templates:
    templates, in_order = {}, spec.startup_policy.startup_policy_order == "InOrder"
    for index, each in enumerate(spec.replicated_jobs):
        job, after = each.template.spec, (f"{it.name}:{it.status}" for it in each.depends_on or ())
        stage, pods = each.name if in_order and index else _stage(after), job.at_once
        if follows_a_leader(metadata.annotations | each.template.annotations):
            templates[each.name + FIRST] = job.template.running(min(pods, 1), stage, each.replicas)
            stage, pods = stage + FIRST, pods - 1
        templates[each.name] = job.template.running(pods, stage, each.replicas)
    return templates


def _leader_worker_set(spec: _LeaderWorkerSet, metadata: Metadata) -> Templates:
    group = spec.leader_worker_template
    leader_first = spec.startup_policy == "LeaderReady" or LWS_EXCLUSIVE in metadata.annotations
    return {
        LEADER: (group.leader_template or group.worker_template).running(1),
        WORKER: group.worker_template.running(group.size - 1, LEADER * leader_first),
    }


def _ray_cluster(spec: _RayCluster, metadata: Metadata) -> Templates:
    templates = {RAY_HEAD: spec.head_group_spec.template.running(1)}
    for it in spec.worker_group_specs or ():
        wanted = 0 if spec.enable_in_tree_autoscaling else min(it.replicas, it.max_replicas)
        replicas = 0 if it.suspend else max(wanted, it.min_replicas)
        templates[it.group_name] = it.template.running(replicas * it.num_of_hosts)
    return templates


def _mpi_job(spec: _MpiJob, metadata: Metadata) -> Templates:
    waits = spec.launcher_creation_policy == "WaitForWorkersReady"
    return {
        role.lower(): it.template.running(it.replicas, WORKER * (waits and role == "Launcher"))
        for role, it in spec.mpi_replica_specs.items()
    }


def _volcano_job(spec: _VolcanoJob, metadata: Metadata) -> Templates:
    templates = {}
    for task in spec.tasks:
        after = task.depends_on or _TaskNames()
        stage = _stage(f"{name}:{after.iteration}" for name in after.name)
        templates[task.name] = task.template.running(task.replicas, stage)
    return templates


def _stage(after: Iterable[str]) -> str:
    return ",".join(sorted(after))


class Reader(NamedTuple):
    resource: Resource
    spec: type[Fields]
    templates: Callable[[Any, Metadata], Templates]
    # Whether each template's pods have a controller of their own.
    separate: bool = False


OWNERS = {
    OwnerKind.JOB: Reader(JOBS, _Job, _job),
    OwnerKind.DEPLOYMENT: Reader(DEPLOYMENTS, _Replicated, _replicated),
    OwnerKind.REPLICA_SET: Reader(REPLICA_SETS, _Replicated, _replicated),
    OwnerKind.STATEFUL_SET: Reader(STATEFUL_SETS, _StatefulSet, _stateful_set),
    OwnerKind.JOBSET: Reader(
        Resource("/apis/jobset.x-k8s.io/v1alpha2", "jobsets"), _JobSet, _jobset, separate=True
    ),
    OwnerKind.LEADER_WORKER_SET: Reader(
        Resource("/apis/leaderworkerset.x-k8s.io/v1", "leaderworkersets"),
        _LeaderWorkerSet,
        _leader_worker_set,
        separate=True,
    ),
    OwnerKind.RAY_CLUSTER: Reader(
        Resource("/apis/ray.io/v1", "rayclusters"), _RayCluster, _ray_cluster
    ),
    OwnerKind.MPI_JOB: Reader(
        Resource("/apis/kubeflow.org/v2beta1", "mpijobs"), _MpiJob, _mpi_job, separate=True
    ),
    OwnerKind.VOLCANO_JOB: Reader(
        Resource("/apis/batch.volcano.sh/v1alpha1", "jobs"), _VolcanoJob, _volcano_job
    ),
}


# The kinds that make an owner from a part of their spec, and the way to that part.
_MAKERS = {
    ("batch/v1", "CronJob"): ("Job", "jobTemplate", "spec"),
    ("ray.io/v1", "RayJob"): ("RayCluster", "rayClusterSpec"),
    ("ray.io/v1", "RayCronJob"): ("RayCluster", "jobTemplate", "rayClusterSpec"),
    ("ray.io/v1", "RayService"): ("RayCluster", "rayClusterConfig"),
}


def owner_in(document: Json, namespace: str) -> tuple[OwnerKey, Owner | str] | None:
    """What a workload in a file would be to its pods, under its own name."""
    version, written = str(document.get("apiVersion")), str(document.get("kind"))
    name, *path = _MAKERS.get((version, written), (written,))
    if path:
        metadata = _at(document, "metadata") or {}
        if path[0] == "jobTemplate" and isinstance(metadata, dict):  # It passes on only these.
            passed = _at(document, "spec", "jobTemplate", "metadata", "annotations")
            metadata = metadata | {"annotations": passed or {}}
        document = {"metadata": metadata, "spec": _at(document, "spec", *path)}
    for kind, reader in OWNERS.items():
        if reader.resource.api_version == version and kind.split()[-1] == name:
            workload = decode_object(msgspec.json.encode(document), OwnerObject)
            workload.metadata.namespace = namespace
            workload.metadata.name = workload.metadata.name or "unnamed"
            return (kind, workload.metadata.key), owner_of(kind, workload)
    return None


def _at(value: object, *keys: str) -> object:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def owner_of(kind: OwnerKind, workload: OwnerObject) -> Owner | str:
    """Text says why it gives no size."""
    metadata, reader = workload.metadata, OWNERS[kind]
    try:
        if metadata.unreadable:
            raise RequestError(metadata.unreadable)
        status = workload.status if kind is OwnerKind.JOB else b"{}"
        spec = msgspec.json.decode(workload.spec, type=reader.spec)
        return Owner(
            templates=reader.templates(spec, metadata),
            separate=reader.separate,
            uid=metadata.uid,
            generation=metadata.generation,
            finished=msgspec.json.decode(status, type=_JobStatus).finished,
            topology=wishes_on(metadata.annotations),
            live=is_live(metadata, workload.spec, workload.status),
            groups=spec.replicas if isinstance(spec, _LeaderWorkerSet) else None,
        )
    except (*UNREADABLE, RequestError, ValueError) as error:
        return f"{kind} {metadata.key} gives it no size: {cause_of(error)}"
