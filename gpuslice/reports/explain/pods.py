"""A pod as `explain` reads it, and the object that it belongs to."""

from gpuslice.kube.full_pod import LivePod
from gpuslice.kube.objects import Pod

# These kinds own their pods through other objects, and put their name in a label.
_OWNER_LABELS = {
    "InferenceService": "serving.kserve.io/inferenceservice",
    "JobSet": "jobset.sigs.k8s.io/jobset-name",
    "LeaderWorkerSet": "leaderworkerset.sigs.k8s.io/name",
    "TrainJob": "jobset.sigs.k8s.io/jobset-name",
    "MPIJob": "training.kubeflow.org/job-name",
}


ExplainedPod = LivePod


def deployment_of(pod: Pod) -> str | None:
    """A Deployment names each ReplicaSet after itself and the hash of its template."""
    suffix = f"-{pod.metadata.labels.get('pod-template-hash')}"
    owners = (each.name for each in pod.metadata.owner_references if each.kind == "ReplicaSet")
    return next((name.removesuffix(suffix) for name in owners if name.endswith(suffix)), None)


def belongs_to(pod: Pod, kind: str, name: str) -> bool:
    if kind == "Pod":
        return pod.metadata.name == name
    if kind == "Deployment":
        return deployment_of(pod) == name
    if kind in _OWNER_LABELS:
        return pod.metadata.labels.get(_OWNER_LABELS[kind]) == name
    return any((each.kind, each.name) == (kind, name) for each in pod.metadata.owner_references)
