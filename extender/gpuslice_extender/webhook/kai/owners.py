"""The objects above a pod. KAI reads its marks from them, ahead of the pod's own."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from gpuslice.kube.api import Json
from gpuslice_extender.webhook.documents import mapping_at

# Such a kind only wraps the workload, whose own marks outrank its.
_WRAPPERS = {
    ("argoproj.io", "Workflow"),
    ("batch", "CronJob"),
    ("trainer.kubeflow.org", "TrainJob"),
    ("nvidia.com", "DynamoGraphDeployment"),
}


@dataclass(frozen=True)
class Owner:
    api_version: str = "v1"
    kind: str = "Pod"
    labels: dict[str, str] = field(default_factory=dict)
    annotations: dict[str, str] = field(default_factory=dict)
    spec: Json = field(default_factory=dict)

    @property
    def type(self) -> tuple[str, str]:
        """Its API group and kind."""
        return self.api_version.rpartition("/")[0], self.kind


def owner_from(document: Json) -> Owner:
    labels, annotations = (
        {key: str(value) for key, value in mapping_at(document, "metadata", part).items()}
        for part in ("labels", "annotations")
    )
    version, kind = str(document.get("apiVersion", "")), str(document.get("kind", ""))
    return Owner(version, kind, labels, annotations, mapping_at(document, "spec"))


def owners_to_come(workload: Json) -> list[Owner]:
    """Of the pods that a workload has yet to make, the nearest first."""
    owner = owner_from(workload)
    if owner.type == ("batch", "CronJob"):
        job = mapping_at(owner.spec, "jobTemplate") | {"apiVersion": "batch/v1", "kind": "Job"}
        return [owner_from(job), owner]
    return [] if owner.type == ("", "Pod") else [owner]


def top_owner(pod: Owner, owners: Sequence[Owner]) -> Owner:
    """`owners` has the nearest first. A pod with none is its own."""
    *below, top = pod, *owners
    while below and (top.type in _WRAPPERS or _is_run_ai_workload(top)):
        inner = below.pop()
        labels, annotations = top.labels | inner.labels, top.annotations | inner.annotations
        top = Owner(inner.api_version, inner.kind, labels, annotations, inner.spec)
    return top


def _is_run_ai_workload(owner: Owner) -> bool:
    return owner.type[0] == "run.ai" and owner.kind.endswith("Workload")
