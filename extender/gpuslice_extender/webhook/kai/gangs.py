"""The gang that KAI's pod-grouper makes of a workload, as a value of our gang-size."""

from collections.abc import Sequence

from gpuslice.domain.gang import ALL
from gpuslice.kube.api import Json
from gpuslice.kube.objects import Metadata
from gpuslice_extender.webhook.documents import mapping_at, mappings_at, value_at
from gpuslice_extender.webhook.kai.owners import Owner

_WHOLE = {("jobset.x-k8s.io", "JobSet"), ("leaderworkerset.x-k8s.io", "LeaderWorkerSet")}
_KUBEFLOW = ("PyTorchJob", "TFJob", "XGBoostJob", "JAXJob", "MPIJob")
_KNATIVE_SIZE = "autoscaling.knative.dev/min-scale"
# KAI makes gangs of these API groups' pods, and we cannot tell their size.
_UNKNOWN = ("grove.io", "amlarc.azureml.com")


def gang_size(pod: Metadata, owners: Sequence[Owner]) -> str:
    """Empty where KAI places each pod by itself, as it does a Job's or a Deployment's."""
    # A RayJob's submitter is made only once its cluster runs.
    is_of_a_job = any(it.kind == "Job" for it in pod.owner_references)
    for owner in owners:
        group, kind = owner.type
        if owner.type in _WHOLE:
            return ALL
        if group == "ray.io" and not is_of_a_job:
            return _ray(owner.spec)
        if group == "kubeflow.org" and kind in _KUBEFLOW:
            return _kubeflow(owner)
    least = pod.annotations.get(_KNATIVE_SIZE, "")
    is_several = least.isascii() and least.isdecimal() and least.lstrip("0") not in ("", "1")
    return least if is_several and "serving.knative.dev/revision" in pod.labels else ""


def size_for_topology(top: Owner) -> str:
    """Only a gang is kept in one domain. KAI keeps no Deployment's pods together."""
    if top.type == ("batch", "Job"):
        return ALL
    return "1" if top.type in (("apps", "StatefulSet"), ("apps", "ReplicaSet")) else ""


def unsized_owner(owners: Sequence[Owner]) -> Owner | None:
    return next((it for it in owners if it.type[0] in _UNKNOWN), None)


def _ray(spec: Json) -> str:
    """The head, and each group's minReplicas, or its replicas if that is 0."""
    spec = mapping_at(spec, "rayClusterSpec") or mapping_at(spec, "rayClusterConfig") or spec
    least = most = 1
    for group in mappings_at(spec, "workerGroupSpecs"):
        hosts = 0 if group.get("suspend") else _count(group, "numOfHosts") or 1
        least += hosts * (_count(group, "minReplicas") or _count(group, "replicas"))
        most += hosts * _count(group, "replicas")
    return ALL if least >= most or spec.get("enableInTreeAutoscaling") else str(least)


def _kubeflow(job: Owner) -> str:
    stated = _count(job.spec, "runPolicy", "schedulingPolicy", "minAvailable")
    if least := stated or _count(job.spec, "elasticPolicy", "minReplicas"):
        return str(least)
    if job.api_version == "kubeflow.org/v2beta1":
        return ALL
    specs = (mapping_at(it) for key, it in job.spec.items() if key.endswith("ReplicaSpecs"))
    roles = (mapping_at(role) for each in specs for role in each.values())
    return str(sum(_count(it, "replicas") if "replicas" in it else 1 for it in roles) or "")


def _count(spec: Json, *path: str) -> int:
    value = value_at(spec, *path)
    return value if type(value) is int and value > 0 else 0
