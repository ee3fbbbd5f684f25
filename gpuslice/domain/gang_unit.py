"""The unit that a pod's operator means, read from what each operator writes on its pods."""

import re
from collections.abc import Mapping
from enum import StrEnum
from typing import NamedTuple

from msgspec import Struct

JOBSET_EXCLUSIVE = "alpha.jobset.sigs.k8s.io/exclusive-topology"
JOBSET_BY_SELECTOR = "alpha.jobset.sigs.k8s.io/node-selector"
LWS_EXCLUSIVE = "leaderworkerset.sigs.k8s.io/exclusive-topology"
VOLCANO_TASK = "volcano.sh/task-spec"
# The roles that operators name for themselves.
LEADER, WORKER, RAY_HEAD = "leader", "worker", "headgroup"
# Ends the role of the pod that exclusive placement binds before the rest of its Job is made.
FIRST = ".first"

_JOBSET, _LWS, _KUBEFLOW = (
    "jobset.sigs.k8s.io/",
    "leaderworkerset.sigs.k8s.io/",
    "training.kubeflow.org/",
)


class OwnerKind(StrEnum):
    JOB = "Job"
    DEPLOYMENT = "Deployment"
    REPLICA_SET = "ReplicaSet"
    STATEFUL_SET = "StatefulSet"
    JOBSET = "JobSet"
    LEADER_WORKER_SET = "LeaderWorkerSet"
    RAY_CLUSTER = "RayCluster"
    MPI_JOB = "MPIJob"
    VOLCANO_JOB = "Volcano Job"


# The kind, and NAMESPACE/NAME.
OwnerKey = tuple[OwnerKind, str]


class Controller(NamedTuple):
    name: str = ""
    kind: str = ""
    api_version: str = ""
    uid: str = ""

    @property
    def owner_kind(self) -> OwnerKind | None:
        if self.api_version.startswith("batch.volcano.sh/"):
            return OwnerKind.VOLCANO_JOB
        # Other projects have kinds of these names too, such as OpenKruise's StatefulSet.
        group = self.api_version.partition("/")[0]
        known = group in ("", "apps", "batch", "ray.io") and self.kind in set(OwnerKind)
        return OwnerKind(self.kind) if known else None


class Unit(Struct, frozen=True, kw_only=True):
    # What states its size.
    owner: OwnerKey | None = None
    # The pod's own Job, whose status counts the pods that have finished.
    job: OwnerKey | None = None
    # Which of the owner's templates the pod is from, and which of that one's Jobs or groups.
    role: str = ""
    copy: str = ""
    # Equal for the pods of one attempt, under however many controllers. Else the controller tells.
    run: str = ""
    # It differs between pods during a rollout.
    revision: str = ""
    # The size of a LeaderWorkerSet's group, which an edit of the owner does not change.
    most: int = 0


def unit_of(
    namespace: str,
    pod_name: str,
    labels: Mapping[str, str],
    annotations: Mapping[str, str],
    controller: Controller,
) -> tuple[str, Unit]:
    """With its name."""
    name, kind = controller.name, controller.owner_kind
    job = (kind, f"{namespace}/{name}") if kind is OwnerKind.JOB else None
    if group := labels.get(f"{_LWS}name"):
        # Its own webhook adds the index to a leader, maybe after ours. The group has that name.
        index, size = labels.get(f"{_LWS}group-index"), annotations.get(f"{_LWS}size", "")
        return f"{group}-{index}" if index else pod_name or group, Unit(
            owner=(OwnerKind.LEADER_WORKER_SET, f"{namespace}/{group}"),
            role=LEADER if labels.get(f"{_LWS}worker-index") == "0" else WORKER,
            copy=index or "",
            revision=labels.get(f"{_LWS}template-revision-hash", ""),
            most=int(size) if re.fullmatch("[0-9]{1,9}", size) else 0,
        )
    if jobset := labels.get(f"{_JOBSET}jobset-name"):
        leads = annotations.get("batch.kubernetes.io/job-completion-index") == "0"
        attempt = (labels.get(f"{_JOBSET}{it}", "") for it in ("jobset-uid", "restart-attempt"))
        role = labels.get(f"{_JOBSET}replicatedjob-name", "")
        return jobset, Unit(
            owner=(OwnerKind.JOBSET, f"{namespace}/{jobset}"),
            job=job,
            role=role + FIRST * (leads and follows_a_leader(annotations)),
            copy=labels.get(f"{_JOBSET}job-index", ""),
            run="/".join([jobset, *attempt]),
        )
    role, template_hash = "", labels.get("pod-template-hash", "")
    if labels.get(f"{_KUBEFLOW}operator-name") == "mpi-operator":
        name, kind = labels.get(f"{_KUBEFLOW}job-name", name), OwnerKind.MPI_JOB
        role = labels.get(f"{_KUBEFLOW}job-role", "")
    elif kind is OwnerKind.REPLICA_SET and template_hash and name.endswith(f"-{template_hash}"):
        name, kind = name.removesuffix(f"-{template_hash}"), OwnerKind.DEPLOYMENT
    elif kind is OwnerKind.RAY_CLUSTER:
        role = labels.get("ray.io/group", "")
    elif kind is OwnerKind.VOLCANO_JOB:
        role = annotations.get(VOLCANO_TASK, "")
    return name, Unit(
        owner=(kind, f"{namespace}/{name}") if kind else None,
        job=job,
        role=role,
        revision=template_hash or labels.get("controller-revision-hash", ""),
    )


def follows_a_leader(annotations: Mapping[str, str]) -> bool:
    """Whether JobSet refuses a Job's other pods until its first is bound."""
    return JOBSET_EXCLUSIVE in annotations and JOBSET_BY_SELECTOR not in annotations
