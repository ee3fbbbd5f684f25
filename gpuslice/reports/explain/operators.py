"""What each controller puts on the pods that it makes, and the objects that it makes for them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from gpuslice.domain.gang import MAX_GANG_SIZE, SCHEDULER_PLUGINS, VOLCANO
from gpuslice.kube.api import Json
from gpuslice.kube.gangs import POD_GROUPS
from gpuslice.reports.explain.templates import Template, count_of
from gpuslice_extender.webhook.documents import mapping_at, mappings_at, value_at

JOBSET = "jobset.x-k8s.io/v1alpha2"
_JOBSET, _LWS = "jobset.sigs.k8s.io/", "leaderworkerset.sigs.k8s.io/"
_KUBEFLOW, _VOLCANO_TASK = "training.kubeflow.org/", "volcano.sh/task-spec"
_VOLCANO_GROUP = "scheduling.k8s.io/group-name"
_EXCLUSIVE = ("alpha.jobset.sigs.k8s.io/exclusive-topology", f"{_LWS}exclusive-topology")
_BY_SELECTOR = "alpha.jobset.sigs.k8s.io/node-selector"
# Only a stored object has these, so its pods know better.
STORED_KEYS = (f"{_JOBSET}jobset-uid", f"{_JOBSET}restart-attempt", _VOLCANO_GROUP)
_ROLES = (
    f"{_JOBSET}replicatedjob-name",
    "ray.io/group",
    _VOLCANO_TASK,
    f"{_KUBEFLOW}replica-type",
    f"{_KUBEFLOW}job-role",
)
# It stands for a UID or a hash.
_NEW = "new"


@dataclass(frozen=True)
class Batch:
    """The pods of one template that have the same controller and labels."""

    pods: int
    controller: Json | None = None
    labels: dict[str, str] = field(default_factory=dict)
    annotations: dict[str, str] = field(default_factory=dict)
    # For a pod's spec that lacks them.
    defaults: Json = field(default_factory=dict)


@dataclass(frozen=True)
class PodGroup:
    """One that an operator makes."""

    api_group: str
    name: str
    minimum: int
    # Volcano's minTaskMember.
    roles: dict[str, int] = field(default_factory=dict)
    # Whether the operator makes it only if it has been set up to.
    assumed: bool = False

    @property
    def document(self) -> Json:
        return {
            "apiVersion": POD_GROUPS[self.api_group].api_version,
            "kind": "PodGroup",
            "metadata": {"name": self.name},
            "spec": {"minMember": self.minimum}
            | ({"minTaskMember": self.roles} if self.roles else {}),
        }

    def joined_by(self, batch: Batch) -> Batch:
        if self.api_group == VOLCANO:
            return replace(batch, annotations=batch.annotations | {_VOLCANO_GROUP: self.name})
        return replace(batch, labels=batch.labels | {"scheduling.x-k8s.io/pod-group": self.name})


def batches_of(document: Json, template: Template, group: PodGroup | None) -> Iterator[Batch]:
    """At least one. Where they are many, only as many as a gang could have."""
    api_group, kind = kind_of(document)
    maker = _MAKERS.get((api_group, kind)) or _MAKERS.get((api_group, ""), _unknown)
    for batch in maker(document, template):
        # A RayJob's submitter comes only once its cluster runs.
        yield group.joined_by(batch) if group and not _is_submitter(template) else batch


def pod_group_made_by(document: Json, templates: Sequence[Template]) -> PodGroup | None:
    """Raises UserError for a count that is no number."""
    (api_group, _), name, spec = kind_of(document), name_of(document), mapping_at(document, "spec")
    members = [it for it in templates if not _is_submitter(it)]
    total = sum(it.replicas for it in members)
    if api_group == "batch.volcano.sh":
        tasks = mappings_at(spec, "tasks")
        roles = {
            _task_name(document, it): count_of(it, "minAvailable", count_of(it, "replicas", 0))
            for it in tasks
        }
        minimum = count_of(spec, "minAvailable", 0) or sum(roles.values())
        return PodGroup(VOLCANO, f"{name}-UID", minimum, roles)
    if api_group == "kubeflow.org":
        policy = value_at(spec, "runPolicy", "schedulingPolicy")
        by_volcano = any(value_at(it.pod, "spec", "schedulerName") == "volcano" for it in members)
        if isinstance(policy, dict):
            maker = VOLCANO if by_volcano or "queue" in policy else SCHEDULER_PLUGINS
            return PodGroup(maker, name, count_of(policy, "minAvailable", total), assumed=True)
    if api_group == "ray.io":
        labels = mapping_at(document, "metadata", "labels")
        if labels.get("ray.io/scheduler-name") == "volcano" or "volcano.sh/queue-name" in labels:
            if _ray_spec(document).get("enableInTreeAutoscaling"):
                total = sum(map(_least_in_ray, members))
            return PodGroup(VOLCANO, f"ray-{name}-pg", total, assumed=True)
        if "ray.io/gang-scheduling-enabled" in labels:
            return PodGroup(SCHEDULER_PLUGINS, name, total, assumed=True)
    return None


def notes_on(batch: Batch, group: PodGroup | None, *, is_gang: bool) -> Iterator[str]:
    if group and group.assumed:
        yield "It is a gang only if its operator has been set up to make PodGroups."
    is_tried = is_gang and _BY_SELECTOR not in batch.annotations
    if not (is_tried or batch.annotations.keys().isdisjoint(_EXCLUSIVE)):
        yield "This answer does not consider its exclusive placement."


def role_of(labels: Mapping[str, str]) -> str:
    """Equal for the pods of one of a workload's templates. Empty if they do not say."""
    if f"{_LWS}name" in labels:
        return "leader" if labels.get(f"{_LWS}worker-index") == "0" else "worker"
    return next((labels[key] for key in _ROLES if key in labels), "")


def kind_of(document: Json) -> tuple[str, str]:
    """With its API group."""
    return str(document.get("apiVersion", "")).rpartition("/")[0], document["kind"]


def name_of(document: Json) -> str:
    return str(value_at(document, "metadata", "name") or "unnamed")


def _owner(api_version: str, kind: str, name: str) -> Json:
    return {"apiVersion": api_version, "kind": kind, "name": name, "uid": f"{kind}/{name}"}


def _itself(document: Json) -> Json:
    return _owner(str(document["apiVersion"]), document["kind"], name_of(document))


def _annotations(holder: Json, *keys: str) -> dict[str, str]:
    own = mapping_at(holder, "metadata", "annotations")
    return {key: str(own[key]) for key in keys if key in own}


def _unknown(document: Json, template: Template) -> Iterator[Batch]:
    """It may make its pods through other objects, so their controller has no API version."""
    yield Batch(template.replicas, {"kind": document["kind"], "name": name_of(document)})


def _pod(document: Json, template: Template) -> Iterator[Batch]:
    yield Batch(1)


def _own(document: Json, template: Template) -> Iterator[Batch]:
    yield Batch(template.replicas, _itself(document))


def _deployment(document: Json, template: Template) -> Iterator[Batch]:
    replica_set = _owner("apps/v1", "ReplicaSet", f"{name_of(document)}-{_NEW}")
    yield Batch(template.replicas, replica_set, {"pod-template-hash": _NEW})


def _job(document: Json, template: Template) -> Iterator[Batch]:
    yield _of_job(name_of(document), template.replicas)


def _of_job(name: str, pods: int, labels: dict[str, str] | None = None) -> Batch:
    own = dict.fromkeys(("job-name", "batch.kubernetes.io/job-name"), name)
    return Batch(pods, _owner("batch/v1", "Job", name), own | (labels or {}))


def _jobset(document: Json, template: Template) -> Iterator[Batch]:
    if template.path[:2] != ("spec", "replicatedJobs"):
        yield from _unknown(document, template)
        return
    name, replicated = name_of(document), template.above[2]
    role, jobs = str(replicated.get("name", "")), count_of(replicated, "replicas", 1)
    placement = _annotations(document, _EXCLUSIVE[0], _BY_SELECTOR) | _annotations(
        mapping_at(replicated, "template"), _EXCLUSIVE[0], _BY_SELECTOR
    )
    for index in range(min(jobs or 1, MAX_GANG_SIZE)):
        own = {
            "jobset-name": name,
            "jobset-uid": _NEW,
            "restart-attempt": "0",
            "replicatedjob-name": role,
            "replicatedjob-replicas": str(jobs),
            "job-index": str(index),
        }
        keys = {_JOBSET + key: value for key, value in own.items()}
        job = _of_job(f"{name}-{role}-{index}", template.replicas // (jobs or 1), keys)
        job = replace(job, annotations=keys | placement)
        if placement and job.pods:  # The others follow the first.
            first = {"batch.kubernetes.io/job-completion-index": "0"}
            yield replace(
                job, pods=1, labels=job.labels | first, annotations=job.annotations | first
            )
            job = replace(job, pods=job.pods - 1)
        yield job


def _leader_worker_set(document: Json, template: Template) -> Iterator[Batch]:
    name, spec = name_of(document), mapping_at(document, "spec")
    group = mapping_at(spec, "leaderWorkerTemplate")
    size, is_worker = count_of(group, "size", 1), "workerTemplate" in template.path
    annotations = {f"{_LWS}size": str(size), **_annotations(document, _EXCLUSIVE[1])}
    for index in range(min(count_of(spec, "replicas", 1) or 1, MAX_GANG_SIZE)):
        leader = f"{name}-{index}"
        own = {"name": name, "group-index": str(index), "group-key": leader}
        labels = {_LWS + key: it for key, it in own.items()}
        if not (is_worker and "leaderTemplate" in group):
            leads = labels | {f"{_LWS}worker-index": "0"}
            yield Batch(1, _owner("apps/v1", "StatefulSet", name), leads, annotations)
        if is_worker:
            follows = annotations | {f"{_LWS}leader-name": leader}
            yield Batch(max(size - 1, 0), _owner("apps/v1", "StatefulSet", leader), labels, follows)


def _is_submitter(template: Template) -> bool:
    return "submitterPodTemplate" in template.path


def _ray_spec(document: Json) -> Json:
    spec = mapping_at(document, "spec", "jobTemplate") or mapping_at(document, "spec")
    return mapping_at(spec, "rayClusterSpec") or mapping_at(spec, "rayClusterConfig") or spec


def _least_in_ray(template: Template) -> int:
    if "workerGroupSpecs" not in template.path:
        return template.replicas
    group = template.above[template.path.index("workerGroupSpecs") + 1]
    least = count_of(group, "minReplicas", 0) * count_of(group, "numOfHosts", 1)
    return min(template.replicas, least)


def _ray(document: Json, template: Template) -> Iterator[Batch]:
    name, is_head = name_of(document), "headGroupSpec" in template.path
    if _is_submitter(template):
        yield _of_job(name, template.replicas)
        return
    group = "headgroup" if is_head else template.role
    labels = {
        "ray.io/is-ray-node": "yes",
        "ray.io/cluster": name,
        "ray.io/node-type": "head" if is_head else "worker",
        "ray.io/group": group,
    }
    yield Batch(template.replicas, _owner("ray.io/v1", "RayCluster", name), labels)


def _kubeflow(document: Json, template: Template) -> Iterator[Batch]:
    name, kind, role = name_of(document), document["kind"].lower(), template.role.lower()
    own = {"job-name": name, "operator-name": f"{kind}-controller", "replica-type": role}
    is_mpi_operator = document["apiVersion"] == "kubeflow.org/v2beta1"
    if is_mpi_operator:
        own = {"job-name": name, "operator-name": "mpi-operator", "job-role": role}
    elif role in ("master", "chief", "launcher"):
        own["job-role"] = "master"
    labels = {_KUBEFLOW + key: value for key, value in own.items()}
    if is_mpi_operator and role == "launcher":
        yield _of_job(f"{name}-launcher", template.replicas, labels)
    else:
        yield Batch(template.replicas, _itself(document), labels)


def _task_name(document: Json, task: Json) -> str:
    if name := task.get("name"):
        return str(name)
    tasks = mappings_at(document, "spec", "tasks")
    return f"default{next((at for at, it in enumerate(tasks) if it is task), 0)}"


def _volcano_job(document: Json, template: Template) -> Iterator[Batch]:
    spec, task = mapping_at(document, "spec"), template.above[:3][-1]
    keys = {"volcano.sh/job-name": name_of(document), _VOLCANO_TASK: _task_name(document, task)}
    defaults = {
        key: it for key, it in spec.items() if key in ("schedulerName", "priorityClassName")
    }
    yield Batch(template.replicas, _itself(document), keys, keys, defaults)


# By API group and kind. No kind stands for any.
_MAKERS: dict[tuple[str, str], Callable[[Json, Template], Iterator[Batch]]] = {
    ("", "Pod"): _pod,
    ("apps", "Deployment"): _deployment,
    ("apps", ""): _own,
    ("batch", ""): _job,
    ("batch.volcano.sh", "Job"): _volcano_job,
    ("jobset.x-k8s.io", "JobSet"): _jobset,
    ("leaderworkerset.x-k8s.io", "LeaderWorkerSet"): _leader_worker_set,
    ("ray.io", ""): _ray,
    **{
        ("kubeflow.org", f"{it}Job"): _kubeflow
        for it in ("PyTorch", "MPI", "TF", "XGBoost", "Paddle", "JAX")
    },
}
